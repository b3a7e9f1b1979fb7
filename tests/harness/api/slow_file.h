#pragma once

#include <sys/types.h>

#include <atomic>
#include <cstdint>
#include <span>

namespace verbsd::api {

// A file on a FUSE file system that stops answering when the test says so. It is mounted nowhere,
// and its server is a child process. Making one needs root.
class SlowFile {
 public:
  static constexpr size_t kSize = size_t{256} << 10;
  // What the server returns for that offset. It discards what is written.
  static uint8_t ByteAt(size_t offset) { return static_cast<uint8_t>(offset % 251); }

  SlowFile();
  SlowFile(SlowFile&&) = delete;
  ~SlowFile();

  int fd() const { return fd_; }
  // A shared mapping of the whole file.
  std::span<uint8_t> bytes() const { return bytes_; }

  // Drops the file's pages, and leaves the next request unanswered.
  void Hang();
  bool has_waiting_request() const { return control_->waiting; }
  // The server resumes after the delay. With an `error`, it fails each read.
  void Answer(int delay_ms = 0, int error = 0);

 private:
  struct Control {
    std::atomic<bool> hung, waiting;
    std::atomic<int> delay_ms, error;
  };

  [[noreturn]] void Serve(int device) const;

  Control* control_;
  pid_t server_;
  int fd_;
  std::span<uint8_t> bytes_;
};

}  // namespace verbsd::api
