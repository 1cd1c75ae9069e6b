#include "packer.h"

#include "message.h"
#include "pool.h"

bool packer_releases = true;

castiron_status packer_run(shared_model *model, const castiron_options *options,
                           castiron_message *message) {
  uint64_t release_count;
  const packer_record *packer = tables_packer(&model->file, model->build, &release_count);
  const release_record *releases = (const release_record *)(packer + 1);
  TRY(system_allocate(&model->packed, packer->bytes, "the packed weights", message));
  // An application's pool forbids threads of ours, and is only lent to calls.
  castiron_options own = {.threads = options->parallel_for ? 1 : options->threads};
  thread_pool *pool = pool_create(&own, model->entry, false);
  if (!pool) return fail(message, CASTIRON_NO_MEMORY, "out of memory");

  castiron_context context = {
      .size = sizeof context, .weights = model_weights(model), .packed = model->packed.start};
  pool_set_context(pool, &context, 0);
  pool_begin_call(pool);
  model->has_released = packer_releases && model->file.is_expendable && release_count > 0;
  region file = {.start = (char *)(uintptr_t)model->file.data, .bytes = model->file.bytes};
  uint64_t weights = (uint64_t)(context.weights - model->file.data);
  for (uint32_t n = 0; n < packer->step_count; n++) {
    int64_t step = (int64_t)packer->first_step + n;
    pool_run(pool, step, model->entry(&context, step, CASTIRON_COUNT_TASKS));
    for (uint64_t i = 0; model->has_released && i < release_count; i++) {
      if (releases[i].step != n) continue;
      system_zero(file, weights + releases[i].offset, releases[i].bytes);
    }
  }
  pool_end_call(pool);
  pool_free(pool);
  return CASTIRON_OK;
}
