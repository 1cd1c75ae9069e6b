"""LSTM, GRU and RNN layers, and packed sequences."""

import copy

import pytest
import torch
from checking import assert_same, check, eager, layers, net
from torch import nn
from torch.export import Dim
from torch.nn.utils.rnn import (
    PackedSequence,
    pack_padded_sequence,
    pack_sequence,
    pad_packed_sequence,
)

import castiron
from castiron._frontends.torch.recurrent import recurrent_layer
from castiron._runtime.program import poison


def side_by_side(*parts):
    return net(lambda self, x: [part(x) for part in self.parts], parts=nn.ModuleList(parts))


def assorted():
    return side_by_side(
        nn.LSTM(6, 21, 2, bias=False, proj_size=5, bidirectional=True),
        nn.GRU(6, 33, bidirectional=True),
        nn.RNN(6, 7, nonlinearity="relu"),
    )


def agrees(program, model, *args):
    poison(program)
    assert_same(program(*args), eager(model, *args))


def test_every_kind_at_any_length_and_batch():
    model, shapes = assorted(), ({0: Dim("time", max=300), 1: Dim("batch", max=40)},)
    program = check(model, torch.randn(5, 3, 6), dynamic_shapes=shapes)
    for time, batch in [(1, 1), (2, 2), (9, 4), (300, 7), (4, 37)]:
        agrees(program, model, torch.randn(time, batch, 6))
    x = 100 * torch.rand(4, 3, 6)
    x[2, 1, 0], x[1, 2, 3] = torch.nan, 1e30
    agrees(program, model, x)


def test_the_steps_do_not_grow_with_the_length():
    model = nn.LSTM(4, 8, batch_first=True).eval()
    short, long = (check(model, torch.randn(2, length, 4)) for length in (4, 2000))
    assert len(layers(long)) == len(layers(short))


@pytest.mark.parametrize(("kind", "units", "batch"), [(nn.LSTM, 200, 1), (nn.GRU, 750, 19)])
def test_a_large_step_gives_the_same_bits_on_any_threads(kind, units, batch, tmp_path):
    model, x = kind(4, units).eval(), torch.randn(7, batch, 4)
    program = check(model, x, dynamic_shapes=({0: Dim("time", max=50)},))
    assert "jump" in [layer.kernel for layer in layers(program)]
    agrees(program, model, x[:4])
    program.save(tmp_path / "m.iron")
    one, *others = (castiron.load(tmp_path / "m.iron", threads=n)(x) for n in (1, 2, 5))
    for other in others:
        assert_same(other, one, 0)


def test_streaming_unbatched_and_given_states():
    def forward(self, x, start):
        y, (self.hidden, self.cell) = self.lstm(x, (self.hidden, self.cell))
        return self.gru(y, start)

    states = {name: torch.rand(2, 10) for name in ("hidden", "cell")}
    model = net(forward, lstm=nn.LSTM(3, 10, 2), gru=nn.GRU(10, 5, bidirectional=True), **states)
    twin = copy.deepcopy(model)
    program = castiron.compile(model, (torch.randn(3, 3), torch.randn(2, 5)))
    for _ in range(3):
        agrees(program, twin, torch.randn(3, 3), 3 * torch.randn(2, 5))


def test_float64_and_weights_that_a_call_gives_run_as_plain_loops():
    def forward(self, x, weight):
        given = torch.func.functional_call(self.gru, {"weight_hh_l0": weight}, x)
        return given, self.lstm(x.double())

    lstm = nn.LSTM(3, 6, proj_size=2, bidirectional=True).double()
    model = net(forward, gru=nn.GRU(3, 4), lstm=lstm)
    shapes = ({0: Dim("time", max=99)}, None)
    program = check(model, torch.randn(5, 2, 3), torch.randn(12, 4), dynamic_shapes=shapes)
    agrees(program, model, torch.randn(8, 2, 3), torch.rand(12, 4))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_gru_that_resets_first_in_reverse_with_lengths(dtype):
    w, r, b = (torch.randn(1, 33, *depth, dtype=dtype) / 3 for depth in ([4], [11], []))
    x, start = torch.randn(6, 3, 4, dtype=dtype), torch.randn(1, 3, 11, dtype=dtype)

    def layer(x, start, lengths):
        options = {"reverse": [True], "lengths": lengths}
        return recurrent_layer("gru_reset_first", x, [start], w, r, b, b, **options)

    lengths = torch.tensor([2, 6, 0])
    y, last = check(layer, x, start, lengths)(x, start, lengths)
    for row, length in enumerate(lengths):
        h, want = start[0, row], torch.zeros(6, 11, dtype=dtype)
        for time in reversed(range(length)):
            gates = w[0] @ x[time, row] + 2 * b[0]
            reset, update = (gates[:22] + r[0, :22] @ h).sigmoid().chunk(2)
            h = want[time] = torch.lerp((gates[22:] + r[0, 22:] @ (reset * h)).tanh(), h, update)
        assert_same((y[:, row], last[0, row]), (want, h))


class Stacked(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(4, 8, batch_first=True), nn.GRU(8, 3)

    def forward(self, x):
        return self.gru(self.lstm(x)[0])


class Packing(Stacked):
    def forward(self, x, lengths):
        y, _ = self.lstm(pack_padded_sequence(x, lengths, True, enforce_sorted=False))
        return pad_packed_sequence(y)


def test_an_exported_file_keeps_its_layers_whole(tmp_path):
    model, x = Stacked().eval(), torch.randn(2, 9, 4)
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "m.pt2")
    program = castiron.compile(tmp_path / "m.pt2")
    assert [layer.kernel for layer in layers(program)].count("recurrent") == 2
    agrees(program, model, torch.rand(2, 9, 4))


@pytest.mark.parametrize("is_traced", [False, True])
def test_torchscript_at_any_length(is_traced, tmp_path):
    model, x = Stacked().eval(), torch.randn(2, 9, 4)
    (torch.jit.trace(model, x) if is_traced else torch.jit.script(model)).save(tmp_path / "m.pt")
    program = castiron.compile(tmp_path / "m.pt", (x,), dynamic_shapes=({1: Dim("time", max=40)},))
    agrees(program, model, torch.rand(2, 13, 4))


@pytest.mark.slow
def test_a_trace_of_packed_sequences():
    model, args = Packing().eval(), (torch.randn(2, 9, 4), torch.tensor([3, 9]))
    program = castiron.compile(torch.jit.trace(model, args), args)
    agrees(program, model, args[0], torch.tensor([5, 4]))


def test_packed_sequences_of_any_lengths():
    def forward(self, tokens, lengths, start):
        packed = pack_padded_sequence(tokens, lengths.cpu(), True, enforce_sorted=False)
        embedded = PackedSequence(self.embedding(packed.data), *packed[1:])
        middle, state = self.lstm(embedded)
        last, hidden = self.gru(middle, start)
        whole = pad_packed_sequence(last, True, -1.0, total_length=tokens.shape[1])
        return pad_packed_sequence(middle), whole, state, hidden, last.data, last.batch_sizes

    lstm, gru = nn.LSTM(4, 9, 2, bidirectional=True), nn.GRU(18, 5)
    model = net(forward, embedding=nn.Embedding(20, 4), lstm=lstm, gru=gru)

    def call(time, *lengths):
        batch = len(lengths)
        return torch.randint(20, (batch, time)), torch.tensor(lengths), torch.randn(1, batch, 5)

    batch = Dim("batch", max=16)
    shapes = ({0: batch, 1: Dim("time", max=64)}, {0: batch}, {1: batch})
    program = castiron.compile(model, call(6, 3, 6, 2), dynamic_shapes=shapes)
    for args in [call(9, 1, 7, 4, 4, 2, 7), call(1, 1), call(30, 30, 30), call(5, 1, 1)]:
        agrees(program, model, *args)
    for lengths, words in [((2, 0), "greater than 0"), ((-1, 3), "than 0"), ((6, 1), "exceed")]:
        with pytest.raises(castiron.RunError, match=words):
            program(*call(5, *lengths))


@pytest.mark.slow
def test_sorted_lengths_and_lists_of_sequences():
    def forward(self, x, lengths):
        _, hidden = self.rnn(pack_padded_sequence(x, lengths))
        listed = pack_sequence([x[:2, 0], x[:, 1]], enforce_sorted=False)
        as_list = pack_padded_sequence(x, lengths.tolist())
        short, _ = pad_packed_sequence(self.rnn(as_list)[0], total_length=4)
        return hidden, pad_packed_sequence(self.rnn(listed)[0]), short

    model, x = net(forward, rnn=nn.RNN(3, 4, bidirectional=True)), torch.randn(5, 3, 3)
    program = castiron.compile(model, (x, torch.tensor([4, 3, 1])))
    agrees(program, model, x, torch.tensor([2, 2, 2]))
    for lengths, words in [([2, 3, 1], "decreasing order"), ([5, 3, 1], "total_length")]:
        with pytest.raises(castiron.RunError, match=words):
            program(x, torch.tensor(lengths))
