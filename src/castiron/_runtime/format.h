// The layout of a `.iron` file; docs/file-format.md gives the rules. Python reads its records and
// constants from this header, so keep to one field a line, and leave no padding.
#pragma once

#include <stdint.h>

#define FORMAT_MAGIC "\x89IRON\r\n\x1a"
#define FORMAT_VERSION 1
#define SECTION_ALIGNMENT 64
#define DELEGATE_NAME_BYTES 64

#define SECTION_REQUIRED 1
#define PORT_WRITTEN 1
#define BUILD_STRICT_MATH 1
#define BUILD_CUDA 2
#define BUILD_PACKS 4
#define CONVENTION_PORTABLE 1

// The same in every version, so that a newer file can be told from a damaged one.
typedef struct {
  char magic[8];
  uint32_t version;
  uint32_t section_count;
  uint64_t file_bytes;
  uint64_t directory_hash;  // of all between the header and the first section
  uint64_t header_hash;     // of the fields above
} header_record;

typedef struct {
  char tag[4];
  uint32_t flags;
  uint64_t offset;
  uint64_t bytes;
  uint64_t hash;  // of all from `offset` to the next section, or to the end of the file
} section_record;

// Begins STAT. The first bytes of the initial state follow; the rest of it is zero.
typedef struct {
  uint64_t state_bytes;
} state_record;

// Begins the PTX section that follows a CUDA build's CODE. The modules follow, each ending in NUL.
typedef struct {
  uint32_t module_count;
  uint32_t counter_count;
} ptx_record;

// Begins the PACK section that follows the CODE of a build that packs weights at load.
typedef struct {
  uint64_t bytes;  // that its steps fill
  uint32_t first_step;
  uint32_t step_count;
} packer_record;

// The rest of PACK: stored weights that the build needs no more after a step.
typedef struct {
  uint64_t step;  // counted from the first
  uint64_t offset;
  uint64_t bytes;
} release_record;

// Below, a string is an offset into STRS, and `first_x` is an index into the table of x.

// METH
typedef struct {
  uint32_t name;
  uint32_t first_port;
  uint32_t input_count;
  uint32_t output_count;
} method_record;

// PORT
typedef struct {
  uint32_t name;
  uint32_t dtype;
  uint32_t flags;
  uint32_t first_dim;
  uint32_t rank;
} port_record;

// DIMS
typedef struct {
  int64_t lower;
  int64_t upper;
  uint32_t name;
  uint32_t reserved;
} dim_record;

// BILD
typedef struct {
  uint32_t target;
  uint32_t architecture;
  uint32_t flags;
  uint32_t first_feature;  // in LIST
  uint32_t feature_count;
  uint32_t code_section;
  uint32_t weights_section;
  uint32_t first_routine;  // one for each method
} build_record;

// CALL, one for each build. Without it, the code is for Linux alone. It is no flag of the build's,
// so that a runtime from before it still runs the file.
typedef struct {
  uint32_t flags;
} convention_record;

// ROUT
typedef struct {
  uint64_t arena_bytes;
  uint64_t scratch_bytes;
  uint64_t live_bytes;
  uint32_t entry_step;  // the number by which the image knows the first layer
  uint32_t first_layer;
  uint32_t layer_count;
  uint32_t first_fault;  // in LIST
  uint32_t fault_count;
  uint32_t size_slots;
} routine_record;

// LAYR
typedef struct {
  uint64_t flops;
  uint32_t kernel;
  uint32_t operators;  // separated by spaces
  uint32_t module;
  uint32_t source;
} layer_record;

// LIST
typedef struct {
  uint32_t text;
} item_record;
