"""Preparing cases side by side in processes of their own, and then timing one at a time while the others sleep."""

import contextlib
import multiprocessing
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

Row = dict[str, Any]
Prepare = Callable[[Any], contextlib.AbstractContextManager[Callable[[], Row]]]  # the context gives what times the case

_BETWEEN_REPORTS = 10.0  # seconds


def _serve(prepare: Prepare, pipe: Connection) -> None:
    """Answers a case with None when it is ready, then the word to start with its row. A failure is text."""
    with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):
        while True:
            case = pipe.recv()
            answer: Row | str
            try:
                with prepare(case) as measure:
                    pipe.send(None)
                    pipe.recv()
                    answer = measure()
            except Exception:
                answer = traceback.format_exc()
            pipe.send(answer)


class _Worker:
    def __init__(self, prepare: Prepare) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(prepare, theirs), daemon=True)
        self.process.start()
        theirs.close()

    def ask(self, message: object) -> None:
        with contextlib.suppress(ConnectionError):  # `answer` reports it
            self.pipe.send(message)

    def answer(self) -> Any:
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            return f"its process ended with status {self.process.exitcode}"

    def stop(self) -> None:
        self.process.kill()
        self.process.join()


class Workers:
    """`deadline` is by `time.monotonic`, and `seconds` is about what timing one case takes."""

    def __init__(self, prepare: Prepare, jobs: int, deadline: float, seconds: float) -> None:
        self._prepare, self._jobs, self._deadline, self._seconds = prepare, jobs, deadline, seconds
        self._workers: dict[int, _Worker] = {}
        self._is_late = False

    def close(self) -> None:
        for number in list(self._workers):
            self._workers.pop(number).stop()

    def results(self, cases: Sequence[tuple[int, Any]]) -> Iterator[tuple[Any, Row | str]]:
        """Each case with its row, or with why it failed alone. Cases with one number share a process and its caches."""
        waiting, jobs = list(cases), self._jobs
        while waiting and not self._is_late:
            failed = []
            while waiting and not self._is_late:
                wave = {number % self._jobs: (number, case) for number, case in reversed(waiting)}
                wave = dict(sorted(wave.items())[:jobs])
                waiting = [each for each in waiting if each not in wave.values()]
                for number, answer in self._wave({number: case for number, (_, case) in wave.items()}):
                    if isinstance(answer, str) and len(wave) > 1:  # the others may have taken its memory
                        failed.append(wave[number])
                        print(f"{wave[number][1]} will be tried again: {answer.splitlines()[-1]}", file=sys.stderr)
                    else:
                        yield wave[number][1], answer
            waiting, jobs = failed, max(1, min(jobs, len(failed) * 2) // 2)

    def _wave(self, cases: dict[int, Any]) -> Iterator[tuple[int, Row | str]]:
        for number, case in cases.items():
            if number not in self._workers:
                self._workers[number] = _Worker(self._prepare)
            self._workers[number].ask(case)
        busy, ready = {self._workers[number].pipe: number for number in cases}, list[int]()
        while busy and (left := self._left() - len(ready) * self._seconds) > 0:
            if not (done := wait(list(busy), min(left, _BETWEEN_REPORTS))):
                print(f"preparing {', '.join(str(cases[number]) for number in busy.values())}", file=sys.stderr)
            for number in [busy.pop(pipe) for pipe in done]:
                if (failure := self._answer(number)) is None:
                    ready.append(number)
                else:
                    yield number, failure
        for number in busy.values():  # so that those that are ready can still be timed
            self._workers.pop(number).stop()
            self._is_late = True
        for number in sorted(ready):
            self._workers[number].ask("start")
            if not self._workers[number].pipe.poll(max(0, min(self._left(), 1e6))):
                self._is_late = True
                return
            yield number, self._answer(number)

    def _left(self) -> float:
        return self._deadline - time.monotonic()

    def _answer(self, number: int) -> Any:
        answer = self._workers[number].answer()
        if isinstance(answer, str):  # the GPU's context may be spoilt, and its memory still held
            self._workers.pop(number).stop()
        return answer
