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
  const int64_t *lengths;
  const float *input, *bias, *old;
  float *new, *cell, *output, *sums, *gated;
} recurrent_turn;

INLINE bool is_active(const recurrent *l, const recurrent_turn *t, int64_t row) {
  return !l->has_lengths || t->time < t->lengths[row];
}

INLINE int64_t lanes_from(int64_t first, int64_t count) {
  return count % LANES ? min(count - first, LANES) : LANES;
}

INLINE vec from_input(const recurrent *l, const recurrent_turn *t, int64_t row, int64_t unit,
                      int gate) {
  const float *from = t->input + row * l->input.row + gate * l->units + unit;
  return load_lanes(from, lanes_from(unit, l->units));
}

INLINE float *sums_at(const recurrent *l, const recurrent_turn *t, int64_t row, int64_t unit,
                      int gate) {
  return t->sums + row * l->sums_pitch + gate * l->part_units + unit - t->first_unit;
}

INLINE vec gate_sum(const recurrent *l, const recurrent_turn *t, int64_t row, int64_t unit,
                    int gate) {
  return from_input(l, t, row, unit, gate) + load(sums_at(l, t, row, unit, gate));
}

INLINE void put_hidden(const recurrent *l, const recurrent_turn *t, int64_t row, int64_t unit,
                       vec hidden) {
  store(t->new + row * l->state_pitch + unit, hidden);
  store_lanes(t->output + row * l->output.row + unit, hidden, lanes_from(unit, l->width));
}

// The gates take two passes, since a core overlaps short chains of operations better than long
// ones. This one leaves its results in place of the sums.
INLINE void open_gates(const recurrent *l, const recurrent_turn *t, int64_t row, int64_t unit) {
  int64_t place = row * l->state_pitch + unit;
  vec gates[3] = {gate_sum(l, t, row, unit, 0), gate_sum(l, t, row, unit, 1)};
  if (l->kind == LSTM) {
    gates[2] = gate_sum(l, t, row, unit, 3);
    each_sigmoid(gates, 3);
    vec new = vec_tanh(gate_sum(l, t, row, unit, 2));
    store(t->cell + place, gates[1] * load(t->cell + place) + gates[0] * new);
    store(sums_at(l, t, row, unit, 3), gates[2]);
    return;
  }
  each_sigmoid(gates, 2);
  store(sums_at(l, t, row, unit, 1), gates[1]);
  float *recalled = sums_at(l, t, row, unit, 2);
  if (l->kind == GRU) {
    store(recalled, gates[0] * (load(recalled) + load(t->bias + unit)));
  } else {
    store(t->gated + place, gates[0] * load(t->old + place));
  }
}

INLINE void update_hidden(const recurrent *l, const recurrent_turn *t, int64_t row, int64_t unit) {
  int64_t place = row * l->state_pitch + unit;
  vec hidden;
  if (l->kind == LSTM) {
    hidden = load(sums_at(l, t, row, unit, 3)) * vec_tanh(load(t->cell + place));
  } else if (l->gates == 3) {
    vec new = vec_tanh(gate_sum(l, t, row, unit, 2));
    hidden = new + load(sums_at(l, t, row, unit, 1)) * (load(t->old + place) - new);
  } else {
    hidden = (l->kind == RNN_TANH ? vec_tanh : vec_relu)(gate_sum(l, t, row, unit, 0));
  }
  if (l->projection.depth) {
    store(t->gated + place, hidden);
  } else {
    put_hidden(l, t, row, unit, hidden);
  }
}

INLINE void put_projected(const recurrent *l, const recurrent_turn *t, int64_t row, int64_t unit) {
  put_hidden(l, t, row, unit, load(sums_at(l, t, row, unit, 0)));
}

INLINE void keep_hidden(const recurrent *l, const recurrent_turn *t, int64_t row, int64_t unit) {
  int64_t place = row * l->state_pitch + unit;
  store(t->new + place, load(t->old + place));
  store_lanes(t->output + row * l->output.row + unit, splat(0), lanes_from(unit, l->width));
}

// Applies `work` to the task's part of `count` units, in the rows that are `active` or are not.
INLINE void for_units(const recurrent *l, const recurrent_turn *t, int64_t count, bool active,
                      void work(const recurrent *, const recurrent_turn *, int64_t, int64_t)) {
  int64_t end = l->parts == 1 ? count : min(t->first_unit + l->part_units, count);
  ROLLED for (int64_t row = 0; row < t->rows; row++) {
    if (is_active(l, t, row) != active) continue;
    ROLLED for (int64_t unit = t->first_unit; unit < end; unit += LANES) { work(l, t, row, unit); }
  }
}

INLINE void take_turn(const recurrent *l, const recurrent_turn *t, const char *weights,
                      const float *scales, const float *projection, bool backwards) {
  // A packed sequence has its longest rows first.
  int64_t rows = t->rows, panel_width = l->weight.vectors * LANES;
  while (rows > 0 && !is_active(l, t, rows - 1)) rows--;
  float *room = t->gated + l->rows * l->state_pitch;
  int64_t panels = l->kind == GRU_RESET_FIRST ? l->panels / 3 * 2 : l->panels;
  recurrent_product p = {t->old, l->state_pitch, rows,          weights, scales,
                         panels, t->sums,        l->sums_pitch, 0};
  multiply_state(&l->weight, p, room, backwards);
  if (l->gates > 1) for_units(l, t, l->units, true, open_gates);
  if (l->kind == GRU_RESET_FIRST) {
    p.x = t->gated, p.panels = l->panels - panels, p.weights += panels * panel_bytes(&l->weight);
    p.sums += panels * panel_width;
    if (l->weight.format >= WEIGHT_BYTES) p.scales += panels * panel_width;
    multiply_state(&l->weight, p, room, backwards);
  }
  for_units(l, t, l->units, true, update_hidden);
  if (l->projection.depth) {
    p.x = t->gated, p.panels = ceil_div(l->width, panel_width),
    p.weights = (const char *)projection;
    multiply_state(&l->projection, p, room, backwards);
    for_units(l, t, l->width, true, put_projected);
  }
  for_units(l, t, l->width, false, keep_hidden);
}

// The weights are [direction][part][panel], and the scales follow their columns. The scratch holds,
// for each row, its sums, the operand of a second product, and room to round an operand.
INLINE void recurrent_task(const recurrent *l, const float *input, const void *weights,
                           const float *scales, const float *bias, const float *projection,
                           const int64_t *lengths, float *state, float *output, float *scratch,
                           int64_t previous_task, int64_t task) {
  int64_t blocks = ceil_div(l->batch, l->rows), panel_width = l->weight.vectors * LANES;
  int64_t part = task % l->parts, direction = task / l->parts / blocks;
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
      .lengths = l->has_lengths ? lengths + row : 0,
      .bias = l->kind == GRU ? bias + direction * l->slot_pitch : 0,
      .cell = state + 2 * l->slot_pitch,
      .sums = scratch,
      .gated = scratch + l->rows * l->sums_pitch,
  };
  ROLLED for (int64_t turn = l->turn; turn < (l->parts > 1 ? l->turn + 1 : l->length); turn++) {
    int64_t left = l->length - 1 - turn;
    t.time = l->reversed >> direction & 1 ? left : turn;
    t.input = input + t.time * l->input.time;
    t.output = output + t.time * l->output.time;
    t.old = state + (~left & 1) * l->slot_pitch;
    t.new = state + (left & 1) * l->slot_pitch;
    take_turn(l, &t, (const char *)weights + panel * panel_bytes(&l->weight), scales, projection,
              turn & 1);
  }
}
