"""Runs a decoder's package in a process of its own, and reports what that machine made of it."""

import json
import sys
import warnings

import numpy as np

PROMPT = [1, 40, 198]


def logits_of(session, head_size):
    """For the prompt, and for one step after it."""
    from tests.support.decoding import Decoder

    decoder = Decoder(session, head_size)
    return np.concatenate([*decoder.feed([PROMPT]), *decoder.feed([[7]])])


def count_nvrtc_calls():
    from cuda.bindings import nvrtc

    calls = []

    def counted(name, function):
        return lambda *arguments: calls.append(name) or function(*arguments)

    for name, member in list(vars(nvrtc).items()):
        if name.startswith("nvrtc") and callable(member) and not isinstance(member, type):
            setattr(nvrtc, name, counted(name, member))
    return calls


def report(package, head_size, device_id=None, without=()):
    calls = count_nvrtc_calls()
    sys.modules.update(dict.fromkeys(without))
    import gpurt

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        providers = device_id and [("CUDAExecutionProvider", {"device_id": device_id})]
        session = gpurt.InferenceSession(package, providers=providers)
        logits = logits_of(session, head_size)
    options = gpurt.ModelPackageOptions(session.get_session_options())
    facts = {
        "variant": gpurt.ModelPackageContext(package).explain("model", options).selected,
        "is_compiled": any("compatibility" in key for key in session.get_modelmeta().custom_metadata_map),
        "provider": session.get_providers()[0],
        "warnings": [str(each.message) for each in caught if each.category is UserWarning],
        "nvrtc_calls": len(calls),
        "logits": logits.tolist(),
    }
    print(json.dumps(facts))
