"""The engine's step: schedule, run the model, accept its tokens, and tell each request's caller."""

import functools
import logging
import time
from collections import deque
from collections.abc import Callable, Iterable

import gpurt
from gpurt.llm.engine.cache_sizing import CacheSizer
from gpurt.llm.engine.request import Request, Update
from gpurt.llm.engine.runner import ModelRunner
from gpurt.llm.engine.scheduler import Scheduler
from gpurt.llm.sampler import Sampler

_logger = logging.getLogger("gpurt")


class StepLoop:
    """Advances all requests by one step at a time. Other threads may only append to `commands`.

    On a GPU, a token is turned into text and delivered while the next step runs. A reply's first and last
    tokens are delivered at once.
    """

    def __init__(
        self, runner: ModelRunner, sizer: CacheSizer, max_batch_size: int, token_budget: int
    ) -> None:
        self.scheduler: Scheduler[Request] = Scheduler(
            runner.blocks, max_batch_size, token_budget, sizer.grow
        )
        self.commands: deque[tuple[bool, Request]] = deque()  # whether a request arrives, or else ends
        self.after_updates: Callable[[], object] | None = None
        self.steps = self.prompt_tokens = self.cached_tokens = self.generated_tokens = 0
        self.drafted_tokens = self.accepted_tokens = 0
        self._runner = runner
        self._sizer = sizer
        self._overlap = gpurt.RunOptions() if runner.decoder.device == "cuda" else None
        self._is_consistent = True  # false while an interruption would leave the bookkeeping half done
        self._has_updates = False

    def step(self) -> bool:
        """Runs one step. Returns False if no request could use one."""
        self.apply_commands()
        self._is_consistent = False
        try:
            has_worked = self._schedule_and_run()
        except Exception as error:  # of no one request, and none should wait for ever
            for request in [each for each in self.scheduler.sequences if not each.is_done]:
                self._fail(request, error)
            has_worked = True
        else:
            self._is_consistent = True
        self.apply_commands()
        self._announce_updates()
        return has_worked

    def apply_commands(self) -> None:
        """Adds and removes the requests that have come and gone, after recovering from any interruption."""
        scheduler = self.scheduler
        if not self._is_consistent:
            scheduler.restart()
            self._discard_inputs(scheduler.sequences)
            self._publish(list(scheduler.sequences))  # one of them may have had its last token
        self._is_consistent = False
        while self.commands:
            arrives, request = self.commands[0]
            if not arrives:
                scheduler.remove(request, request.keeps_cache)
            elif request not in scheduler.sequences:
                scheduler.add(request, request.previous)
                request.previous = None
            self.commands.popleft()
        self._is_consistent = True

    def _schedule_and_run(self) -> bool:
        scheduler = self.scheduler
        next_in_line = scheduler.first_waiting() if scheduler.waiting else None
        batch = scheduler.schedule()
        if not batch:
            if (
                waiting := scheduler.first_waiting()
            ) and waiting is next_in_line:  # not even alone does it fit
                self._fail(waiting, self._sizer.failure)
            return waiting is not None
        if len(batch) <= self._runner.max_speculating:
            for request in batch:
                if draft := request.propose_draft():
                    scheduler.add_draft(request, draft)
        for group in self._runner.split(batch):
            self._run(group)
        self.steps += 1
        return True

    def _run(self, group: list[Request]) -> None:
        """Runs the model on a group. If that fails, each request is tried alone."""
        overlap = self._overlap
        try:
            if overlap is not None:
                overlap.on_launch = functools.partial(self._publish, group)
            sampler = self._runner.run(group, overlap)
        except BaseException as error:
            has_states = self._runner.decoder.has_states
            for request in group:
                request.scheduled -= len(request.draft)
                request.draft = []
                if has_states:  # the run may have advanced some of them
                    request.computed = 0
            self._discard_inputs(group)
            if not isinstance(error, Exception):
                self._is_consistent = True  # Ctrl-C mostly lands here, and need not cost the KV cache
                raise
            for request in [each for each in group if not each.is_done]:
                if len(group) == 1:
                    self._fail(request, error)
                elif not has_states:  # with them, it is recomputed alone anyway
                    self._run([request])
            return
        finally:
            if overlap is not None:
                overlap.on_launch = None
        self._runner.has_run = True
        self._publish(self._accept(group, sampler))

    def _discard_inputs(self, requests: Iterable[Request]) -> None:
        """Forgets what a step's inputs are updated from, which an interruption may have left half changed."""
        self._runner.drop_bindings()
        for request in requests:
            request.reset_sampling()

    def _accept(self, group: list[Request], sampler: Sampler) -> list[Request]:
        """Appends each request's new tokens, and returns the requests whose text should not wait."""
        blocks, sampled, now = self.scheduler.blocks, sampler.tokens(), time.perf_counter()
        urgent, row = [], 0
        for request in group:
            first_row, row = row, row + 1 + len(request.draft)
            if not request.has_started:
                self._count_prompt(request)
            tokens = sampled[first_row:row]
            if request.draft:
                tokens = self._verify_draft(request, tokens)
            is_wanted = not request.is_done and request.computed + request.scheduled >= len(request.tokens)
            if not is_wanted or tokens[-1] < 0:
                blocks.commit(request, request.scheduled - len(request.draft))
                if is_wanted:
                    self._fail(request, request.sampling.failure())
                continue
            if request.logprobs is not None:
                request.record_logprobs(sampler, range(first_row, first_row + len(tokens)))
            is_first = len(request.tokens) == request.prompt_length
            blocks.append(request, tokens)
            request.record_time(now, is_first)
            self.generated_tokens += len(tokens)
            is_last = tokens[-1] in request.eos_ids or len(request.tokens) == request.max_length
            if is_first or is_last or self._overlap is None:
                urgent.append(request)
        return urgent

    def _count_prompt(self, request: Request) -> None:
        """Records, in a request's first step, how much of its prompt was cached."""
        request.has_started, request.reply.reused_tokens = True, request.computed
        self.prompt_tokens += request.prompt_length
        self.cached_tokens += request.computed

    def _verify_draft(self, request: Request, sampled: list[int]) -> list[int]:
        tokens = request.verify_draft(sampled)
        self.drafted_tokens += len(request.draft)
        self.accepted_tokens += len(tokens) - 1
        return tokens

    def _publish(self, requests: list[Request]) -> None:
        """Turns the tokens that the requests' callers have not seen into text, and delivers it."""
        for request in requests:
            if request.published == len(request.tokens) or request.is_done:
                continue
            self._has_updates = True
            try:
                update = request.take_update()
                if update.finish_reason:
                    self.end(request)
                request.on_update(update)
            except Exception as error:
                self._fail(request, error)
            except BaseException:  # some of its text may be lost
                self._fail(request, RuntimeError("the engine was interrupted while it delivered this reply"))
                raise
        self._announce_updates()

    def end(self, request: Request) -> None:
        """Stops a request's updates at once, and has its blocks freed between steps."""
        self.commands.append((False, request))
        request.is_done = True

    def _fail(self, request: Request, error: Exception) -> None:
        """Ends a request, and delivers the error."""
        self.end(request)
        self._has_updates = True
        try:
            request.on_update(Update(request, "", [], None, None, error))
        except Exception:
            _logger.exception("a request's on_update failed")

    def _announce_updates(self) -> None:
        if self._has_updates and self.after_updates is not None:
            self._has_updates = False
            try:
                self.after_updates()
            except Exception:  # it would end the serving thread, and every request would wait for ever
                _logger.exception("after_updates failed")
