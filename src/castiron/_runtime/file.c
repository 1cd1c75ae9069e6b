#include "file.h"

#include <inttypes.h>
#include <string.h>

#include "hash.h"
#include "message.h"
#include "reading.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "Records are read in place, which needs a little-endian CPU."
#endif

enum { CHUNK = 128 << 10 };  // hashed as it arrives, while it is still in cache

castiron_status file_damaged(castiron_message *message, const char *part) {
  return fail(message, CASTIRON_DAMAGED, "the file is damaged: %s", part);
}

castiron_status file_newer(castiron_message *message, const char *what) {
  return fail(message, CASTIRON_NEWER, "the file needs a newer castiron: %s", what);
}

static uint64_t least(uint64_t a, uint64_t b) { return a < b ? a : b; }

// `header` holds as much of the file's start as there is.
static castiron_status check_header(const header_record *header, uint64_t bytes,
                                    castiron_message *message) {
  if (bytes == 0) return fail(message, CASTIRON_FOREIGN, "not a .iron file: it is empty");
  if (memcmp(header->magic, FORMAT_MAGIC, least(bytes, sizeof header->magic)) != 0) {
    bool zip = memcmp(header->magic, "PK\3\4", 4) == 0;
    return fail(message, CASTIRON_FOREIGN, "not a .iron file%s",
                zip ? ", but a zip archive; make one from a .pt2 with `castiron compile`" : "");
  }
  if (bytes < sizeof *header) {
    return fail(message, CASTIRON_DAMAGED, "the file is truncated within its header");
  }
  if (hash_finish(hash_start(), (const char *)header, offsetof(header_record, header_hash)) !=
      header->header_hash) {
    return file_damaged(message, "its header fails its checksum");
  }
  if (header->version > FORMAT_VERSION) {
    file_newer(message, "its format is version ");
    message_append(message, "%" PRIu32 ", and this one reads up to %d", header->version,
                   FORMAT_VERSION);
    return CASTIRON_NEWER;
  }
  if (bytes != header->file_bytes) {
    return fail(message, CASTIRON_DAMAGED, "the file is %s: it has %" PRIu64 " bytes, not %" PRIu64,
                bytes < header->file_bytes ? "truncated" : "damaged", bytes, header->file_bytes);
  }
  if (header->version == 0 || header->section_count == 0 ||
      header->section_count > (bytes - sizeof *header) / sizeof(section_record)) {
    return file_damaged(message, "its header is not valid");
  }
  return CASTIRON_OK;
}

// Here and below, `reading` is NULL for a file that is all in memory.
static castiron_status fetch(file_reading *reading, uint64_t end, castiron_message *message) {
  return reading ? reading_await(reading, end, message) : CASTIRON_OK;
}

static castiron_status fetch_and_hash(iron_file *file, file_reading *reading, uint64_t begin,
                                      uint64_t end, uint64_t *hash, castiron_message *message) {
  hasher state = hash_start();
  for (; end - begin > CHUNK; begin += CHUNK) {
    TRY(fetch(reading, begin + CHUNK, message));
    hash_stripes(&state, file->data + begin, CHUNK);
  }
  TRY(fetch(reading, end, message));
  *hash = hash_finish(state, file->data + begin, end - begin);
  return CASTIRON_OK;
}

static castiron_status check_directory(iron_file *file, file_reading *reading,
                                       const header_record *header, castiron_message *message) {
  file->sections = (const section_record *)(file->data + sizeof *header);
  file->section_count = header->section_count;
  uint64_t records_end = sizeof *header + file->section_count * (uint64_t)sizeof(section_record);

  // The first record says where the directory's padding ends.
  TRY(fetch(reading, sizeof *header + sizeof(section_record), message));
  uint64_t end = file->sections[0].offset, hash;
  if (end < records_end || end > file->bytes) {
    return file_damaged(message, "its directory is not valid");
  }
  TRY(fetch_and_hash(file, reading, sizeof *header, end, &hash, message));
  if (hash != header->directory_hash) {
    return file_damaged(message, "its directory fails its checksum");
  }

  for (uint32_t i = 0; i < file->section_count; i++) {
    const section_record *section = &file->sections[i];
    if (section->offset < end || section->offset > file->bytes ||
        section->offset % SECTION_ALIGNMENT != 0 ||
        section->bytes > file->bytes - section->offset) {
      return file_damaged(message, "its directory is not valid");
    }
    end = section->offset + section->bytes;
  }
  return CASTIRON_OK;
}

static castiron_status check_body(iron_file *file, file_reading *reading,
                                  const header_record *header, castiron_message *message) {
  TRY(check_directory(file, reading, header, message));
  for (uint32_t i = 0; i < file->section_count; i++) {
    const section_record *section = &file->sections[i];
    uint64_t end = i + 1 < file->section_count ? section[1].offset : file->bytes, hash;
    TRY(fetch_and_hash(file, reading, section->offset, end, &hash, message));
    if (hash != section->hash) {
      file_damaged(message, "its ");
      message_append(message, "%.4s section fails its checksum", section->tag);
      return CASTIRON_DAMAGED;
    }
  }
  return CASTIRON_OK;
}

static castiron_status read_open_file(iron_file *file, system_file descriptor,
                                      const castiron_options *options, castiron_message *message) {
  header_record header = {0};
  TRY(system_read(descriptor, (char *)&header, 0, least(file->bytes, sizeof header), message));
  TRY(check_header(&header, file->bytes, message));
  if (options->map_file) {
    TRY(system_map_file(&file->owned, descriptor, file->bytes, message));
    file->data = file->owned.start;
    return check_body(file, NULL, &header, message);
  }
  TRY(system_allocate(&file->owned, file->bytes, "the file", message));
  file->data = file->owned.start;
  file->is_expendable = true;
  uint64_t threads = options->parallel_for ? 1 : options->threads;  // it forbids threads of ours
  file_reading *reading = reading_start(descriptor, file->owned.start, file->bytes, threads);
  if (!reading) return fail(message, CASTIRON_NO_MEMORY, "out of memory");
  castiron_status status = check_body(file, reading, &header, message);
  reading_stop(reading);
  memcpy(file->owned.start, &header, sizeof header);  // the one that was checked
  return status;
}

castiron_status file_read(iron_file *file, const char *path, const castiron_options *options,
                          castiron_message *message) {
  *file = (iron_file){0};
  system_file descriptor;
  TRY(system_open(path, &descriptor, &file->bytes, message));
  castiron_status status = read_open_file(file, descriptor, options, message);
  system_close(descriptor);
  return status;
}

castiron_status file_borrow(iron_file *file, const void *data, uint64_t bytes,
                            castiron_message *message) {
  *file = (iron_file){.data = data, .bytes = bytes};
  header_record header = {0};
  if (bytes > 0) memcpy(&header, data, least(bytes, sizeof header));
  TRY(check_header(&header, bytes, message));
  if ((uintptr_t)data % SECTION_ALIGNMENT != 0) {
    TRY(system_allocate(&file->owned, bytes, "the file", message));
    file->data = memcpy(file->owned.start, data, bytes);
  }
  return check_body(file, NULL, &header, message);
}
