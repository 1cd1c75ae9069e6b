"""Streams have caches of their own, and those that run together are decoded as one batch."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import castiron
from castiron._runtime.batch import Batcher
from castiron.llm import Busy, LanguageModel
from llm.small_models import changed

PROMPTS = ["Once upon a time", "Once upon a hill", "N", "Grüß dich 👋" * 33, "def main():"]


@pytest.fixture
def batches(monkeypatch):
    """For each batch, the position and the count of tokens of its calls."""
    seen, run = [], Batcher.run

    def noting(self, calls):
        seen.append([(position, len(tokens)) for _, (tokens, position) in calls])
        return run(self, calls)

    monkeypatch.setattr(Batcher, "run", noting)
    return seen


def opened(model, number):
    sampling = {"temperature": 1, "seed": number, "frequency_penalty": 0.5} if number % 2 else {}
    prompt = PROMPTS[number % len(PROMPTS)]
    return model.generate(prompt, max_tokens=12 + number, logprobs=2, eos_token_id=None, **sampling)


def results(streams):
    """Goes round them, and gives each one's text and log-probabilities."""
    turns = itertools.zip_longest(*streams, fillvalue="")
    texts = map("".join, zip(*turns, strict=True))
    return [(text, stream.logprobs) for text, stream in zip(texts, streams, strict=True)]


def alone(program, count):
    return [results([opened(LanguageModel(program), n)])[0] for n in range(count)]


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_interleaved_streams_are_one_batch_with_the_bits_of_each_alone(compiled, batches, kind):
    want = alone(program := compiled(kind).program, 19)
    model = LanguageModel(program.clone(threads=3))
    for _ in range(2):  # the second time, the caches hold the prompts
        batches.clear()
        assert results([opened(model, n) for n in range(19)]) == want
        assert max(map(len, batches)) > 16 and len(batches) < 120  # the runtime takes 16 at once


def test_streams_on_threads_have_the_bits_of_each_alone(llama, batches):
    model, begun = LanguageModel(llama.program), threading.Barrier(8)

    def read(number):
        first = next(stream := opened(model, number))
        begun.wait()
        return first + "".join(stream), stream.logprobs

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(read, range(8))) == alone(llama.program, 8)
    assert max(map(len, batches)) > 1


def test_a_stream_takes_the_free_cache_with_the_longest_prefix(llama):
    model = LanguageModel(llama.program)
    results([model.generate(each, max_tokens=9) for each in ("abcdef", "abxyzuvw", "hello")])
    busy, *others = streams = [model.generate(x) for x in ("abxyzu!", "hello", "abxyzu?")]
    for stream in streams:
        next(stream)
    assert (busy.cached_tokens, *(stream.cached_tokens for stream in others)) == (6, 4, 2)


@pytest.mark.parametrize("how", ["close", "with", "drop", "finish"])
def test_a_stream_that_is_over_frees_its_place_and_its_cache(llama, how):
    model = LanguageModel(llama.program, max_streams=1)
    next(stream := model.generate("Once upon a time", max_tokens=30))
    with pytest.raises(Busy, match="max_streams of 1"):
        model.generate("a")
    if how == "close":
        stream.close()
        assert (list(stream), stream.reason) == ([], "closed")
    elif how == "with":
        with stream:
            next(stream)
    elif how == "drop":
        del stream
    else:
        list(stream)
        stream.close()
        assert stream.reason == "max_tokens"
    next(other := model.generate("Once upon a hill"))
    assert other.cached_tokens == len("Once upon a ")


def test_closing_does_not_wait_for_the_thread_that_reads(llama, monkeypatch):
    stream, run = LanguageModel(llama.program).generate("a"), Batcher.run
    inside, closed = threading.Event(), threading.Event()

    def held_up(self, calls):
        inside.set()
        closed.wait()
        return run(self, calls)

    monkeypatch.setattr(Batcher, "run", held_up)
    with ThreadPoolExecutor(1) as pool:
        pieces = pool.submit(list, stream)
        inside.wait()
        stream.close()
        closed.set()
        assert (pieces.result(), stream.reason) == ([], "closed")


def test_a_stream_that_is_not_read_soon_leaves_the_batch(llama, batches):
    model = LanguageModel(llama.program)
    next(idle := opened(model, 0))
    made = len(idle.tokens)
    list(opened(model, 30))
    assert sum(len(batch) == 2 for batch in batches) == 8 and len(idle.tokens) == made


def test_an_error_in_one_stream_is_not_anothers(llama):
    model = LanguageModel(llama.program)
    doomed = model.generate("a", suppress_tokens=range(3, 258), no_repeat_ngram_size=1)
    next(doomed)
    assert results([opened(model, 0)]) == alone(llama.program, 1)
    with pytest.raises(castiron.RunError, match="rule out every token"):
        list(doomed)


@pytest.mark.parametrize("rewind", [None, 0])
def test_an_interruption_ends_only_the_stream_that_was_being_read(llama, monkeypatch, rewind):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = LanguageModel(changed(llama.program, rewind=rewind))
    spared, hit = opened(model, 0), opened(model, 1)
    first, _ = next(spared), next(hit)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Batcher, "run", interrupt)
        list(hit)
    assert first + "".join(spared) == alone(llama.program, 1)[0][0]


def test_a_cache_that_cannot_go_back_is_reused_only_from_its_end(llama):
    model = LanguageModel(changed(llama.program, rewind=0))
    list(first := model.generate("Once upon a time", max_tokens=4))
    list(longer := model.generate([*first.prompt_tokens, *first.tokens, 7], max_tokens=1))
    list(other := model.generate("Once upon a hill", max_tokens=1))
    assert (longer.cached_tokens, other.cached_tokens) == (len(first.prompt_tokens) + 3, 0)
