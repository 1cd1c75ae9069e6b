// What a program tells of itself.
#include "program.h"

const castiron_info *castiron_get_info(const castiron_program *program) {
  return program ? &program->info : NULL;
}

const void *castiron_get_attachment(const castiron_program *program, const char *name,
                                    uint64_t *bytes) {
  return program && name && bytes ? tables_attachment(&program->model->file, name, bytes) : NULL;
}

const castiron_method *castiron_get_method(const castiron_program *program, uint32_t method) {
  if (!program || method >= program->model->tables.method_count) return NULL;
  return &program->model->methods[method];
}

const castiron_port *castiron_get_port(const castiron_program *program, uint32_t method,
                                       uint32_t port) {
  if (!castiron_get_method(program, method) || port >= model_port_count(program->model, method)) {
    return NULL;
  }
  return &model_ports(program->model, method)[port];
}

const castiron_layer *castiron_get_layer(const castiron_program *program, uint32_t method,
                                         uint32_t step) {
  const castiron_method *found = castiron_get_method(program, method);
  if (!found || step >= found->step_count) return NULL;
  return &program->model->layers[(uint64_t)program->model->routines[method].first_layer + step];
}
