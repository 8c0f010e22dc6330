"""Drives a decoder in onnxruntime-genai's format by hand, as a user of onnxruntime's API would."""

import numpy as np

from gpurt import OrtValue

_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}


class Decoder:
    """A decode loop. With a `capacity`, one buffer is bound as past and present. Without, the cache grows."""

    def __init__(self, session, head_size, batch=1, layout="BNSH", capacity=0, device="cpu"):
        self.session = session
        self.mask = np.zeros((batch, 0), np.int64)
        self.past = {}
        for cache in session.get_inputs()[2:]:
            is_transposed = layout == "BNHS" and cache.name.endswith("value")
            shape = (
                batch,
                cache.shape[1],
                *((head_size, capacity) if is_transposed else (capacity, head_size)),
            )
            self.past[cache.name] = np.full(shape, np.nan, _TYPES[cache.type])
        self.presents = [name.replace("past_key_values", "present") for name in self.past]
        self.binding = session.io_binding() if capacity else None
        if self.binding:
            self.binding.bind_output("logits")
            for (name, array), present in zip(self.past.items(), self.presents, strict=True):
                buffer = OrtValue.ortvalue_from_numpy(array, device)
                self.binding.bind_ortvalue_input(name, buffer)
                self.binding.bind_ortvalue_output(present, buffer)

    def feed(self, rows):
        """Each entry's logits for its own tokens. Short rows are padded on the right."""
        ids = np.zeros((len(rows), max(map(len, rows))), np.int64)
        mask = np.zeros_like(ids)
        for entry, row in enumerate(rows):
            ids[entry, : len(row)], mask[entry, : len(row)] = row, 1
        mask = np.hstack([self.mask, mask])
        if self.binding:
            self.binding.bind_cpu_input("input_ids", ids)
            self.binding.bind_cpu_input("attention_mask", mask)
            self.session.run_with_iobinding(self.binding)
            logits = self.binding.get_outputs()[0].numpy()
        else:
            feeds = {"input_ids": ids, "attention_mask": mask, **self.past}
            logits, *presents = self.session.run(["logits", *self.presents], feeds)
            self.past = dict(zip(self.past, presents, strict=True))
        self.mask = mask
        return [logits[entry, : len(row)].astype(np.float32) for entry, row in enumerate(rows)]
