"""What a model keeps in Python, or in its arguments, from one call to the next."""

import collections
import contextvars
import copy
import itertools
import queue
import random
import time

import numpy as np
import pytest
import torch
from checking import assert_same, net
from stages import captured
from torch import nn
from torch.export import Dim

import castiron

STEPS = {}


def step(**attributes):
    """A model's forward(), and the attributes that it starts with."""

    def register(forward):
        STEPS[forward.__name__] = (forward, attributes)
        return forward

    return register


def made(forward):
    model = net(forward, weight=nn.Parameter(torch.tensor([1.0, -2, 3])), total=torch.ones(3))
    vars(model).update(copy.deepcopy(STEPS[forward.__name__][1]))
    return model


@step(last=None, history=[])
def smoothing(self, x):
    y = x * self.weight
    self.last = y if self.last is None else 0.8 * self.last + 0.2 * y
    self.history.append(self.last)
    return self.last


@step(pair=(torch.zeros(3), torch.ones(3)), table={"old": torch.ones(3)})
def in_containers(self, x):
    old, (h, c) = self.table["old"], self.pair
    self.pair, self.table["old"] = (c + x, h.tanh()), x
    self.total = self.total + old
    return old * h + self.total


@step(recent=collections.deque(maxlen=2))
def a_window(self, x):
    self.recent.append(x.mul_(2) + 1)
    self.total += 1
    return torch.stack(list(self.recent)).mean(0) * self.total


@step(count=0, rate=1.0, peak=0.0)
def counters(self, x):
    self.count += 2
    self.rate *= 0.5
    peak, self.peak = self.peak, x.max().item()
    return x * self.count + self.rate - peak


@step(position=0, cache=torch.zeros(12, 3))
def a_position(self, x):
    self.cache[self.position : self.position + 1] = x
    self.position += 1
    return self.cache[: self.position].mean(0)


@step(turn=0, is_first=True)
def turns(self, x):
    self.turn, was_first, self.is_first = (self.turn + 1) % 2, self.is_first, False
    return (x.sin, x.cos)[self.turn]() * (0 if was_first else 1)


@step(seen=0)
def warming_up(self, x):
    self.seen += 1
    return x / self.seen if self.seen > 2 else x.exp()


@step(frame=0, key=None)
def every_third(self, x):
    if self.frame % 3 == 0:
        self.key = x.exp()
    self.frame += 1
    return torch.cond(x[0] > 0, torch.add, torch.mul, (self.key, x))


@step(frame=np.int64(0), key=torch.zeros(3), gain=1.0)
def every_fifth(self, x):
    self.frame += 1
    if self.frame % 5 == 0:
        self.key, self.gain = x.clone(), self.gain / 2
        self.total += x
    return (x - self.key) * self.gain + self.total


@step(schedule=iter([1.0, 1.0, 1.0]))
def a_short_iterator(self, x):
    return x * next(self.schedule, 0.5)


@step(peak=torch.zeros(3))
def through_data(self, x):
    old = self.peak[:]
    self.peak.data = torch.maximum(self.peak, x)
    self.total.data[1] += x[0]
    self.weight.data.mul_(0.5)
    return self.peak - old + self.total * self.weight


@step(grid=None, shape=None, calls=0, log=[], took=0.0)
def only_notes(self, x):
    start = time.perf_counter()
    if self.shape != x.shape:
        self.shape, self.grid = x.shape, x.new_ones(x.shape).cumsum(0)
    self.weight.data *= self.grid > 1
    self.calls += 1
    self.seen = y = x * self.weight + self.grid
    self.log.append((y, y.sum().item()))
    self.took += time.perf_counter() - start
    return y


@pytest.mark.parametrize("name", STEPS)
def test_a_program_remembers_what_the_model_does(name):
    forward, _ = STEPS[name]
    model, twin = made(forward), made(forward)
    program = castiron.compile(model, (torch.zeros(3),), verify=name in ("smoothing", "only_notes"))
    assert_same(model.state_dict(), twin.state_dict())
    for model in (twin, made(forward)):
        for x in torch.randn(6, 3):
            with torch.no_grad():
                assert_same(program(x.clone()), model(x.clone()))
        program.reset()


def test_caches_and_notes_make_no_state():
    assert not captured(made(only_notes), torch.ones(3)).graph.state


def test_a_closure_and_an_empty_buffer_are_state_too():
    def make():
        def forward(self, x):
            nonlocal previous
            self.first = x if self.first is None else self.first
            change, previous = x - previous, x
            return change * self.first

        previous, model = torch.zeros(3), net(forward)
        model.register_buffer("first", None)
        return model

    program, model = castiron.compile(make(), (torch.ones(3),), verify=False), make()
    for x in torch.randn(3, 3):
        assert_same(program(x), model(x))


def test_a_counter_matters_long_after_the_rehearsal():
    def forward(self, x):
        self.count += 1
        if self.count > 101:
            raise OverflowError
        old, self.last = self.last, x
        return x if self.count < 100 else old

    model = net(forward, count=0, last=None)
    program = castiron.compile(model, (torch.ones(3),), verify=False)
    for x in torch.randn(101, 3):
        assert_same(program(x), model(x))
    with pytest.raises(castiron.Error, match="the model raises OverflowError"):
        program(x)


def test_a_size_is_state_unless_it_only_keys_a_cache():
    def forward(self, x):
        if self.table is None or x.shape[0] > self.rows:
            self.rows, self.table = x.shape[0], torch.arange(x.shape[0]).cos()
        before, self.length = self.length, x.shape[0]
        return x * self.table[: x.shape[0]] + before

    model, shapes = net(forward, table=None, rows=0, length=4), ({0: Dim("n", min=2, max=9)},)
    program = castiron.compile(model, (torch.ones(4),), dynamic_shapes=shapes, verify=False)
    for x in map(torch.randn, (4, 7, 2, 3)):
        assert_same(program(x), model(x))


def growing_list(self, x):
    self.kept.append(x)
    return torch.stack(self.kept).sum(0)


def long_wait(self, x):
    self.kept.append(x)
    return x if len(self.kept) < 1000 else self.kept[0]


def late_change(self, x):
    self.count += 1
    self.last = "late" if self.count > 1000 else None
    return x if self.last is None else -x


def of_any_size(self, x):
    self.last = x if self.last is None else self.last + x
    return self.last


def nothing_at_first(self, x):
    old, self.last = self.last, x.sum()
    return old


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (growing_list, "keeps 'kept'.* grows"),
        (long_wait, "keeps 'kept'.* grows"),
        (late_change, "keeps 'last'.* only some calls change it"),
        (of_any_size, r"keeps 'last'.* is float32\[3\] for the example"),
        (nothing_at_first, "keeps 'last'.* the result None in one call"),
    ],
)
def test_what_cannot_be_state_is_refused(forward, cause):
    model, shapes = net(forward, kept=[], count=0, last=None), ({0: Dim("n", min=2, max=5)},)
    with pytest.raises(castiron.CompileError, match=rf"(?s)remembering.py:\d+.*{cause}"):
        castiron.compile(model, (torch.ones(3),), dynamic_shapes=shapes)


def counted(array):
    array += 1
    return int(array[0])


def filled():
    line = queue.Queue()
    for number in range(3):
        line.put(number)
    return line


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (lambda: np.zeros(1), lambda x: counted(x)),
        (itertools.count, lambda x: next(x)),
        (lambda: iter(range(99)), lambda x: next(x)),
        (lambda: [(n for n in range(99))], lambda x: next(x[0])),
        (lambda: random.Random(1), lambda x: x.random()),
        (lambda: random.Random(1).random, lambda x: x()),
        (lambda: np.random.default_rng(1), lambda x: x.random()),
        (lambda: np.random.default_rng(1).random, lambda x: x()),
        (filled, lambda x: x.get()),
    ],
)
@pytest.mark.parametrize("is_attribute", [True, False])
def test_state_that_has_no_path_is_refused_and_left_alone(make, draw, is_attribute):
    source = make()
    if is_attribute:
        model = net(lambda self, x: x * (draw(self.source) < 50), source=source)
    else:
        model = net(lambda self, x: x * (draw(source) < 50))
    with pytest.raises(castiron.CompileError, match=r"remembering.py:\d+: .* a Python number"):
        castiron.compile(model, (torch.ones(3),))
    assert draw(source) == draw(make())


def test_a_context_variable_is_state_and_a_filled_queue_is_a_log():
    def forward(self, x):
        total.set(total.get() + x)
        last.set(x)
        self.results.put(x)
        return total.get() * last.get()

    total, last = contextvars.ContextVar("total"), contextvars.ContextVar("last")
    total.set(zeros := torch.zeros(3))
    model = net(forward, results=queue.Queue())
    program = castiron.compile(model, (torch.ones(3),))
    assert total.get() is zeros and last.get(None) is None and model.results.empty()
    for x in torch.randn(3, 3):
        assert_same(program(x), model(x))


def test_tensors_put_into_arguments_reach_the_caller(tmp_path):
    def forward(self, x, cache):
        (h, c), cache["tail"][0] = cache["pair"], x + cache["tail"][0]
        cache["pair"], cache["scores"] = (c + x, h), x[:2] * 2
        return h + cache["tail"][0], cache["scores"]

    zeros, model = torch.zeros(3), net(forward)
    ours, theirs = ({"tail": [zeros], "pair": (zeros, zeros)} for _ in "ab")
    castiron.compile(model, (torch.ones(3), ours)).save(tmp_path / "m.iron")
    program = castiron.load(tmp_path / "m.iron")
    for x in torch.randn(3, 3):
        assert_same(program(x, cache=ours), model(x, theirs))
        assert_same(ours, theirs)
        del ours["scores"], theirs["scores"]
    assert not zeros.any()


def appending(self, x, cache):
    cache["keys"].append(x)
    return x + 1


def counting(self, x, cache):
    cache["step"] += 1
    return x + 1


@pytest.mark.parametrize("forward", [appending, counting])
def test_other_changes_to_arguments_are_refused(forward):
    with pytest.raises(castiron.CompileError, match=r"remembering.py:\d+: .* argument at 'cache\."):
        castiron.compile(net(forward), (torch.ones(3), {"keys": [torch.ones(3)], "step": 0}))


@pytest.mark.parametrize("view", [torch.Tensor.contiguous, lambda x: x.flatten(1)])
def test_a_write_after_a_possible_copy_follows_the_strides(view):
    def layouts():
        x = torch.arange(48.0)
        return (
            x[:24].view(2, 3, 4),
            x.view(4, 3, 4)[::2],
            x[:24].view(3, 4, 2).permute(2, 0, 1),
            x[:24].view(2, 4, 3).mT,
        )

    model = net(lambda self, x: view(x).div_(4))
    program = castiron.compile(model, (layouts()[3],))
    for place in range(4):
        ours, array, theirs = (layouts()[place] for _ in "abc")
        want = model(theirs)
        assert_same((program(ours), ours), (want, theirs))
        assert np.array_equal(program(array.numpy()), want) and array.equal(theirs)


def test_a_result_that_depends_on_strides_needs_a_contiguous_input():
    model = net(lambda self, x: x.contiguous().div_(4) + x)
    program, x = castiron.compile(model, (torch.ones(2, 3),)), torch.arange(6.0)
    assert torch.equal(program(x.clone().view(2, 3)), x.view(2, 3) / 2)
    with pytest.raises(castiron.InputError, match="must be contiguous"):
        program(x.view(3, 2).T)
    assert torch.equal(x, torch.arange(6.0))
