"""The scheduler and the block manager, driven by a model that records what each cache position holds."""

import random
from collections import Counter

import pytest

from gpurt.llm.engine.block_manager import BlockManager
from gpurt.llm.engine.scheduler import Scheduler
from gpurt.llm.engine.sequence import SequenceState

BLOCK = 4


class RecordingModel:
    """Stores at each position the whole prefix that a real key would depend on, and checks every read."""

    def __init__(self, total_blocks, max_batch_size=4, token_budget=10):
        self.blocks = BlockManager(BLOCK)
        self.blocks.resize(total_blocks)
        self.scheduler = Scheduler(self.blocks, max_batch_size, token_budget)
        self.cache = {}

    def add(self, tokens, previous=None):
        sequence = SequenceState(list(tokens), len(tokens))
        self.scheduler.add(sequence, previous)
        return sequence

    def step(self, draft=lambda sequence: []):
        batch = self.scheduler.schedule()
        assert len(batch) <= self.scheduler.max_batch_size
        assert sum(each.scheduled for each in batch) <= self.scheduler.token_budget
        for each in batch:
            if each.computed == len(each.tokens) - 1 and (guesses := draft(each)):
                self.scheduler.add_draft(each, guesses)
        for each in batch:
            text = each.tokens[: each.computed] + each.scheduled_tokens()
            assert each.scheduled >= 1 and len(text) == each.computed + each.scheduled
            for position in range(len(text)):
                place = each.blocks[position // BLOCK], position % BLOCK
                if position >= each.computed:
                    self.cache[place] = text[: position + 1]
                assert self.cache[place] == text[: position + 1]
        for each in batch:
            if each.computed + each.scheduled < len(each.tokens):
                self.blocks.commit(each, each.scheduled)
                continue
            new = [next_token(each.tokens)]
            while len(new) <= len(each.draft) and each.draft[len(new) - 1] == new[-1]:
                new.append(next_token(each.tokens + new))
            self.blocks.append(each, new)
        return batch

    def check_blocks(self, sequences):
        """Exactly the blocks that sequences hold are in use, and each has at most one partly filled."""
        held = Counter(block for each in sequences for block in each.blocks)
        assert self.blocks.total_blocks - self.blocks.free_blocks == len(held)
        assert all(
            self.blocks.is_free(block) == (block not in held) for block in range(self.blocks.total_blocks)
        )
        for each in sequences:
            assert 0 <= len(each.blocks) * BLOCK - each.computed < BLOCK
            assert not each.computed % BLOCK or held[each.blocks[-1]] == 1


def next_token(tokens):
    return sum(tokens[-3:]) % 3


@pytest.mark.parametrize("seed", range(40))
def test_random_traffic_reads_only_its_own_prefix_and_returns_every_block(seed):
    rng = random.Random(seed)
    model = RecordingModel(rng.choice([9, 12, 40]), rng.choice([1, 3, 8]), rng.choice([3, 10, 50]))
    stems = [rng.choices(range(3), k=20) for _ in range(2)]
    everyone, live, parked = [], {}, []  # `live` has the length at which each ends

    def draft(sequence):
        first = next_token(sequence.tokens)
        return [first, *rng.choices(range(3), k=rng.randrange(5))] if rng.random() < 0.3 else []

    for step in range(1000):
        if step < 120 and rng.random() < 0.4:
            previous = parked.pop(rng.randrange(len(parked))) if parked and rng.random() < 0.6 else None
            stem = previous.tokens if previous else rng.choice(stems)
            sequence = model.add(
                stem[: rng.randrange(21)] + rng.choices(range(3), k=rng.randint(1, 3)), previous
            )
            live[sequence] = len(sequence.tokens) + rng.randint(1, 8)
            everyone.append(sequence)
        for each in live:
            each.is_paused = step < 120 and rng.random() < 0.2
        if rng.random() < 0.01:
            model.scheduler.restart()
        has_work = any(not each.is_paused for each in live)
        assert model.step(draft) or not has_work or model.step()  # a lone sequence may preempt itself once
        for each in [each for each, end in live.items() if len(each.tokens) >= end or rng.random() < 0.02]:
            del live[each]
            if is_kept := rng.random() < 0.4:
                parked.append(each)
            model.scheduler.remove(each, is_kept)
        model.check_blocks(everyone)
        if step >= 120 and not live:
            break
    assert not live
    for each in parked:
        model.scheduler.remove(each)
    assert model.blocks.free_blocks == model.blocks.total_blocks


def test_decoding_goes_on_while_a_long_prompt_comes_in_chunks():
    model = RecordingModel(40)
    first = model.add([1])
    model.step()
    long = model.add([2] * 25)
    steps = [[(each, each.scheduled) for each in model.step()] for _ in range(4)]
    assert steps == [[(first, 1), (long, count)] for count in (9, 9, 7, 1)]


def test_the_youngest_is_preempted_and_resumes_first():
    model = RecordingModel(3)
    old, middle, young = (model.add([token] * 3) for token in range(3))
    model.step(), model.step()
    late = model.add([1, 2])
    assert model.step() == [old]
    assert model.scheduler.waiting == [middle, young, late]


def test_requests_that_arrive_together_compute_their_prefix_once():
    model = RecordingModel(40, token_budget=50)
    sequences = [model.add([*range(13), last]) for last in range(3)]
    assert [[each.scheduled for each in model.step()] for _ in range(2)] == [[14], [1, 2, 2]]
    assert len({tuple(each.blocks[:3]) for each in sequences}) == 1


def test_equal_blocks_after_different_prefixes_are_not_shared():
    model = RecordingModel(40, token_budget=50)
    first = model.add([0] * 4 + [2] * 5)
    model.step()
    second = model.add([1] * 4 + [2] * 5)
    model.step()
    assert not {*first.blocks} & {*second.blocks}


def test_a_cached_prefix_is_evicted_from_its_end():
    model = RecordingModel(4, token_budget=50)
    for tokens in ([1] * 13, [2] * 7):
        sequence = model.add(tokens)
        model.step()
        model.scheduler.remove(sequence)
    again = model.add([1] * 13)
    model.step()
    assert again.scheduled == 13 - 2 * BLOCK
