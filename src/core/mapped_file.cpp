#include "core/mapped_file.h"

#include <sys/mman.h>
#include <unistd.h>

#include <csignal>
#include <cstdint>

namespace abyssal {

// The process's handler of SIGBUS. Signals that aren't about our mappings go where they did before.
class BusErrors {
 public:
  static void watch(MappedFile& file) {
    const Turn turn;
    struct sigaction current {};
    sigaction(SIGBUS, nullptr, &current);
    // A handler that came after ours may pass signals on to it, so taking them back would loop.
    if (!was_installed || current.sa_handler == SIG_DFL) {
      previous = current;
      struct sigaction ours {};
      ours.sa_sigaction = handle;
      ours.sa_flags = SA_SIGINFO | SA_ONSTACK;
      sigaction(SIGBUS, &ours, nullptr);
      was_installed = true;
    }
    file.next_ = first;
    first = &file;
  }

  static void forget(const MappedFile& file) {
    const Turn turn;
    MappedFile** link = &first;
    while (*link != &file) link = &(*link)->next_;
    *link = file.next_;
  }

 private:
  // A handler can't take a mutex. It can spin, since no holder of this reads a mapped file.
  struct Turn {
    Turn() {
      while (is_taken.exchange(true)) {
      }
    }
    Turn(Turn&&) = delete;
    ~Turn() { is_taken = false; }
  };

  static bool replace_with_zeros(const void* address) {
    const Turn turn;
    for (MappedFile* file = first; file != nullptr; file = file->next_) {
      const uintptr_t offset =
          reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(file->data());
      if (offset >= static_cast<uintptr_t>(file->bytes_)) continue;
      file->is_lost_ = true;
      return mmap(file->memory_.data(), file->bytes_, PROT_READ,
                  MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0) != MAP_FAILED;
    }
    return false;
  }

  static void handle(int number, siginfo_t* info, void* context) {
    if (info->si_code == BUS_ADRERR && replace_with_zeros(info->si_addr)) return;
    const bool was_sent = info->si_code <= 0;
    if (previous.sa_handler == SIG_IGN && was_sent) return;
    if (previous.sa_handler == SIG_DFL || previous.sa_handler == SIG_IGN) {
      std::signal(number, SIG_DFL);
      std::raise(number);
    } else if ((previous.sa_flags & SA_SIGINFO) != 0) {
      previous.sa_sigaction(number, info, context);
    } else {
      previous.sa_handler(number);
    }
  }

  static inline std::atomic<bool> is_taken = false;
  static inline bool was_installed = false;
  static inline struct sigaction previous {};
  static inline MappedFile* first = nullptr;
};

MappedFile::MappedFile(const File& file) : bytes_(file.when_opened().size), memory_(file, bytes_) {
  // What isn't cached yet is then read into huge pages, where the file system has them.
  madvise(memory_.data(), bytes_, MADV_HUGEPAGE);
  BusErrors::watch(*this);
}

MappedFile::~MappedFile() { BusErrors::forget(*this); }

void MappedFile::let_go(int64_t offset, int64_t bytes) const {
  const int64_t before = offset % sysconf(_SC_PAGESIZE);
  madvise(memory_.data() + offset - before, before + bytes, MADV_DONTNEED);
}

}  // namespace abyssal
