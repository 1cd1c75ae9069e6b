// A recurrent layer, after its input has been projected. A task takes some rows of one direction,
// and one part of their units. Where one part has all units, a task runs the whole sequence. Else
// the runtime repeats the kernel for each turn, and so no task ever waits for another.
//
// A row of the state is two hidden states, which turns read and write in alternation so that the
// last writes the first, and then an LSTM's cell. Each starts on a cache line.
#pragma once

#include "recurrent_product.h"

typedef enum { LSTM, GRU, GRU_RESET_FIRST, RNN_TANH, RNN_RELU } recurrent_kind;

typedef struct {
  int64_t time, row;
} sequence_pitches;

typedef struct {
  recurrent_kind kind;
  int64_t gates;     // for each unit
  int64_t reversed;  // a bit for each direction
  int64_t length, batch, units, width;
  int64_t rows, parts, part_units;  // of a task
  int64_t turn;                     // if there are several parts
  bool has_lengths;
  recurrent_matrix weight, projection;  // without a projection, that one's depth is 0
  int64_t panels;                       // of a part, whose columns are [gate][part_units]
  sequence_pitches input, output;
  int64_t slot_pitch, state_pitch, sums_pitch;
} recurrent;

// What a task works on in one turn. Each pointer is to its first row.
typedef struct {
  int64_t time, rows, first_unit;
  int64_t onwards;  // from this time to the next turn's
  const int64_t *lengths;
  const float *input, *bias, *old;
  float *new, *cell, *output, *sums, *gated;
} recurrent_turn;

// Some neighbouring vectors of a row's units, which go through the gates together.
typedef struct {
  const recurrent *layer;
  const recurrent_turn *turn;
  int64_t row, unit;
  int count;
} unit_block;

#define EACH UNROLL for (int i = 0; i < u->count; i++)

INLINE bool is_active(const recurrent *l, const recurrent_turn *t, int64_t row) {
  return !l->has_lengths || t->time < t->lengths[row];
}

// Only a block of one vector can reach past the end of a row.
INLINE int64_t lanes_in(const unit_block *u, int64_t size) {
  return u->count == 1 && size % LANES ? min(size - u->unit, LANES) : LANES;
}

INLINE int64_t in_state(const unit_block *u, int i) {
  return u->row * u->layer->state_pitch + u->unit + i * LANES;
}

INLINE float *sums_of(const unit_block *u, int gate, int i) {
  const recurrent *l = u->layer;
  int64_t column = gate * l->part_units + u->unit - u->turn->first_unit + i * LANES;
  return u->turn->sums + u->row * l->sums_pitch + column;
}

INLINE void load_input(const unit_block *u, int gate, vec to[]) {
  const recurrent *l = u->layer;
  const float *from = u->turn->input + u->row * l->input.row + gate * l->units + u->unit;
  EACH {
    to[i] = load_lanes(from + i * LANES, lanes_in(u, l->units));
    uintptr_t next = beyond(from, u->turn->onwards * l->input.time + i * LANES);
    if (i * LANES % 16 == 0) __builtin_prefetch((const void *)next, 0, 2);
  }
}

INLINE void open_gate(const unit_block *u, int gate, void activation(vec[], int), vec to[]) {
  load_input(u, gate, to);
  EACH to[i] += load(sums_of(u, gate, i));
  activation(to, u->count);
}

INLINE void put_output(const unit_block *u, const vec y[]) {
  const recurrent *l = u->layer;
  float *to = u->turn->output + u->row * l->output.row + u->unit;
  EACH {
    store_lanes(to + i * LANES, y[i], lanes_in(u, l->width));
    uintptr_t next = beyond(to, u->turn->onwards * l->output.time + i * LANES);
    if (i * LANES % 16 == 0) __builtin_prefetch((const void *)next, 0, 2);
  }
}

INLINE void put_hidden(const unit_block *u, const vec hidden[]) {
  EACH store(u->turn->new + in_state(u, i), hidden[i]);
  put_output(u, hidden);
}

INLINE void lstm_cell(const unit_block *u) {
  vec gate[TOGETHER], x[TOGETHER];
  open_gate(u, 2, each_tanh, x);
  open_gate(u, 0, each_sigmoid, gate);
  EACH x[i] *= gate[i];
  open_gate(u, 1, each_sigmoid, gate);
  EACH x[i] += gate[i] * load(u->turn->cell + in_state(u, i));
  EACH store(u->turn->cell + in_state(u, i), x[i]);
  open_gate(u, 3, each_sigmoid, gate);
  each_tanh(x, u->count);
  EACH x[i] *= gate[i];
  if (u->layer->projection.depth) {
    EACH store(u->turn->gated + in_state(u, i), x[i]);
  } else {
    put_hidden(u, x);
  }
}

INLINE void put_projected(const unit_block *u) {
  vec x[TOGETHER];
  EACH x[i] = load(sums_of(u, 0, i));
  put_hidden(u, x);
}

INLINE void reset_state(const unit_block *u) {
  vec gate[TOGETHER];
  open_gate(u, 0, each_sigmoid, gate);
  EACH store(u->turn->gated + in_state(u, i), gate[i] * load(u->turn->old + in_state(u, i)));
}

INLINE void gru_cell(const unit_block *u) {
  vec gate[TOGETHER], x[TOGETHER];
  load_input(u, 2, x);
  if (u->layer->kind == GRU) {
    open_gate(u, 0, each_sigmoid, gate);
    EACH x[i] += gate[i] * (load(sums_of(u, 2, i)) + load(u->turn->bias + u->unit + i * LANES));
  } else {
    EACH x[i] += load(sums_of(u, 2, i));
  }
  open_gate(u, 1, each_sigmoid, gate);
  each_tanh(x, u->count);
  EACH x[i] += gate[i] * (load(u->turn->old + in_state(u, i)) - x[i]);
  put_hidden(u, x);
}

INLINE void rnn_cell(const unit_block *u) {
  vec x[TOGETHER];
  load_input(u, 0, x);
  EACH x[i] += load(sums_of(u, 0, i));
  if (u->layer->kind == RNN_TANH) {
    each_tanh(x, u->count);
  } else {
    EACH x[i] = vec_relu(x[i]);
  }
  put_hidden(u, x);
}

INLINE void keep_hidden(const unit_block *u) {
  EACH store(u->turn->new + in_state(u, i), load(u->turn->old + in_state(u, i)));
  put_output(u, (const vec[TOGETHER]){{0}});
}

#undef EACH

// Applies `work` to the task's part of `size` units, in the rows that are `active` or are not.
INLINE void for_units(const recurrent *l, const recurrent_turn *t, int64_t size, bool active,
                      void work(const unit_block *)) {
  int64_t end = l->parts == 1 ? size : min(t->first_unit + l->part_units, size);
  bool is_even = (size | (l->parts > 1 ? l->part_units : 0)) % (TOGETHER * LANES) == 0;
  ROLLED for (int64_t row = 0; row < t->rows; row++) {
    if (is_active(l, t, row) != active) continue;
    int64_t unit = t->first_unit;
    ROLLED for (; unit + TOGETHER * LANES <= end; unit += TOGETHER * LANES) {
      work(&(unit_block){l, t, row, unit, TOGETHER});
    }
    ROLLED for (; !is_even && unit < end; unit += LANES) {
      work(&(unit_block){l, t, row, unit, 1});
    }
  }
}

INLINE void take_turn(const recurrent *l, const recurrent_turn *t, const char *weights,
                      const float *scales, const float *projection, bool backwards) {
  // A packed sequence has its longest rows first.
  int64_t rows = t->rows, panel_width = l->weight.vectors * LANES;
  while (rows > 0 && !is_active(l, t, rows - 1)) rows--;
  float *room = t->gated + l->rows * l->state_pitch;
  recurrent_product p = {
      .x = t->old,
      .x_pitch = l->state_pitch,
      .rows = rows,
      .weights = weights,
      .scales = scales,
      .panels = l->kind == GRU_RESET_FIRST ? l->panels / 3 * 2 : l->panels,
      .sums = t->sums,
      .sums_pitch = l->sums_pitch,
  };
  multiply_state(&l->weight, p, room, backwards);
  if (l->kind == GRU_RESET_FIRST) {
    for_units(l, t, l->units, true, reset_state);
    p.weights += p.panels * panel_bytes(&l->weight), p.sums += p.panels * panel_width;
    if (l->weight.format >= WEIGHT_BYTES) p.scales += p.panels * panel_width;
    p.x = t->gated, p.panels /= 2;
    multiply_state(&l->weight, p, room, backwards);
  }
  if (l->gates == 4) for_units(l, t, l->units, true, lstm_cell);
  if (l->gates == 3) for_units(l, t, l->units, true, gru_cell);
  if (l->gates == 1) for_units(l, t, l->units, true, rnn_cell);
  if (l->projection.depth) {
    p.x = t->gated, p.panels = ceil_div(l->width, panel_width);
    p.weights = (const char *)projection;
    multiply_state(&l->projection, p, room, backwards);
    for_units(l, t, l->width, true, put_projected);
  }
  if (l->has_lengths) for_units(l, t, l->width, false, keep_hidden);
}

// A worker that takes both halves of a layer starts each odd turn with the half that it has just
// used. The spare end of the state's first row says whether one did so in the turn before.
INLINE int64_t choose_part(const recurrent *l, float *state, int64_t previous_task, int64_t task) {
  if (l->parts != 2) return task % l->parts;
  float *took_both = state + l->state_pitch - 1;
  if (l->turn & 1) return (task & 1) ^ (*took_both != 0);
  if (task == 1 && (l->turn == 0 || *took_both != (previous_task == 0))) {
    *took_both = previous_task == 0;
  }
  return task & 1;
}

// The weights are [direction][part][panel], and the scales follow their columns. The scratch holds,
// for each row, its sums, the operand of a second product, and room to round an operand.
INLINE void recurrent_task(const recurrent *l, const float *input, const void *weights,
                           const float *scales, const float *bias, const float *projection,
                           const int64_t *lengths, float *state, float *output, float *scratch,
                           int64_t previous_task, int64_t task) {
  int64_t blocks = ceil_div(l->batch, l->rows), panel_width = l->weight.vectors * LANES;
  int64_t part = choose_part(l, state, previous_task, task), direction = task / l->parts / blocks;
  int64_t row = task / l->parts % blocks * l->rows;
  int64_t panel = (direction * l->parts + part) * l->panels;
  bool is_whole = __builtin_constant_p(l->batch) && l->batch % l->rows == 0;
  if (l->weight.format >= WEIGHT_BYTES) scales += panel * panel_width;
  projection += direction * ceil_div(l->width, panel_width) * panel_width * l->projection.depth;
  state += (direction * l->batch + row) * l->state_pitch;
  input += row * l->input.row + direction * l->gates * l->units;
  output += row * l->output.row + direction * l->width;

  recurrent_turn t = {
      .rows = is_whole ? l->rows : min(l->batch - row, l->rows),
      .first_unit = part * l->part_units,
      .onwards = l->reversed >> direction & 1 ? -1 : 1,
      .lengths = l->has_lengths ? lengths + row : 0,
      .bias = l->kind == GRU ? bias + direction * l->slot_pitch : 0,
      .cell = state + 2 * l->slot_pitch,
      .sums = scratch,
      .gated = scratch + l->rows * l->sums_pitch,
  };
  ROLLED for (int64_t turn = l->turn; turn < (l->parts > 1 ? l->turn + 1 : l->length); turn++) {
    int64_t left = l->length - 1 - turn;
    t.time = t.onwards < 0 ? left : turn;
    t.input = input + t.time * l->input.time;
    t.output = output + t.time * l->output.time;
    t.old = state + (~left & 1) * l->slot_pitch;
    t.new = state + (left & 1) * l->slot_pitch;
    take_turn(l, &t, (const char *)weights + panel * panel_bytes(&l->weight), scales, projection,
              l->parts <= 2 && turn & 1);
  }
}
