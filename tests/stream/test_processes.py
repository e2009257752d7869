"""Interrupts, abandoned streams, forks and torch's DataLoader."""

import fcntl
import json
import signal

import pytest

from .support import clips, in_order, output_of, start_python, word_tokenizer, write


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "a.csv", clips(101))


def test_ctrl_c_stops_a_rank_that_waits_for_an_index(source, cache):
    in_order(source)
    (index,) = cache.rglob("*.index")
    index.unlink()
    script = """
        import signal, sys, tokenstream
        signal.signal(signal.SIGINT, signal.default_int_handler)
        tokenstream.Stream(sys.argv[1], batch_size=1, progress=lambda *_: print(flush=True))
    """
    with index.with_suffix(".lock").open("w") as builder:
        fcntl.flock(builder, fcntl.LOCK_EX)
        rank = start_python(script, source)
        rank.stdout.readline()
        rank.send_signal(signal.SIGINT)
        output_of(rank, -signal.SIGINT)


def test_ctrl_c_during_a_step_neither_loses_nor_repeats_a_batch(source):
    script = """
        import signal, sys, tokenstream
        stream, calm = (tokenstream.Stream(sys.argv[1], batch_size=900, epochs=None) for _ in "ab")
        next(stream)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for attempt in range(1, 60):
            try:
                signal.setitimer(signal.ITIMER_REAL, attempt * 3e-5)
                for _ in stream:
                    pass
            except KeyboardInterrupt:
                calm.load_state_dict(stream.state_dict())
                assert next(stream).text == next(calm).text
    """
    output_of(start_python(script, source))


def test_abandoned_streams_leave_no_threads_and_let_python_exit(source):
    script = """
        import os, sys, time, tokenstream
        def started():
            stream = tokenstream.Stream(sys.argv[1], batch_size=4, epochs=None, threads=3)
            next(stream)
            return stream
        def held():
            return [len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd")]

        import numpy
        if sys.platform == "linux":
            before = held()
            for _ in range(20):
                started()
            closed = started()
            closed.close()
            before[1] += 1  # The closed stream can still locate rows, and so keeps its lease.
            while held() != before:
                time.sleep(0.01)
        still_running = started()
    """
    output_of(start_python(script, source))


def test_a_forked_child_and_its_parent_both_carry_on(source, tmp_path):
    script = """
        import os, sys, tokenstream
        def opened(**options):
            return tokenstream.Stream(sys.argv[1], batch_size=7, tokenizer=sys.argv[2], **options)
        def rest(stream):
            return [batch.input_ids.tolist() for batch in stream]

        expected = rest(opened(filter="id > 5", epochs=40))
        for taken in range(1, 12):
            stream = opened(filter="id > 5", epochs=40)
            for _ in range(taken):
                next(stream)
            if not (child := os.fork()):
                # A new filter needs polars, whose threads a fork leaves behind.
                is_filtered = taken > 1 or opened(filter="id > 90").num_rows == 10
                os._exit(0 if is_filtered and rest(stream) == expected[taken:] else 1)
            assert rest(stream) == expected[taken:]
            assert os.waitpid(child, 0)[1] == 0
    """
    output_of(start_python(script, source, word_tokenizer(tmp_path / "t.json")))


def test_a_dataloader_gives_the_same_batches_with_any_workers(source, tmp_path):
    script = """
        import json, sys, tokenstream
        from itertools import islice
        def opened():
            options = {"tokenizer": sys.argv[2], "rank": 1, "world_size": 2, "epochs": 2}
            return tokenstream.Stream(sys.argv[1], batch_size=4, filter="id > 3", **options)
        def contents(batches):
            return [[list(batch.text), batch.input_ids.tolist()] for batch in batches]

        made_before_torch = opened()
        from torch.utils.data import DataLoader
        found = {"plain": contents(opened())}
        found["no workers"] = contents(DataLoader(made_before_torch, batch_size=None))
        for workers, context in ((3, "fork"), (1, "spawn")):
            stream = opened()
            options = {"num_workers": workers, "multiprocessing_context": context}
            first = list(islice(DataLoader(stream, batch_size=None, num_workers=2), 5))
            stream.load_state_dict(stream.state_dict(after=first[-1]))
            found[context] = contents([*first, *DataLoader(stream, batch_size=None, **options)])
        print(json.dumps(found))
    """
    found = json.loads(output_of(start_python(script, source, word_tokenizer(tmp_path / "t.json"))))
    assert len(found["plain"]) == 26
    assert found == dict.fromkeys(["plain", "no workers", "fork", "spawn"], found["plain"])


@pytest.mark.parametrize("context", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_that_repeat_a_pass_say_so(source, context):
    script = """
        import sys, tokenstream
        from torch.utils.data import DataLoader
        stream = tokenstream.Stream(sys.argv[1], batch_size=50)
        options = {"num_workers": 1, "multiprocessing_context": sys.argv[2]}
        def run(name):
            print(f"<pass>{name}", file=sys.stderr, flush=True)
            list(DataLoader(stream, batch_size=None, **options))

        run("first"), run("again")
        stream.load_state_dict(stream.state_dict())
        run("loaded")
        next(stream)
        run("moved")
    """
    process = start_python(script, source, context)
    passes = process.communicate(timeout=120)[1].split("<pass>")[1:]
    assert process.returncode == 0, passes
    assert [text.split()[0] for text in passes if "repeating the batches" in text] == ["again"]
