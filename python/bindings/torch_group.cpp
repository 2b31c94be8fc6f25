// The ranks that torchrun started, through abyssal._torch.distributed.
#include <cstring>
#include <mutex>

#include "bindings.h"
#include "core/error.h"
#include "parallel/process_group.h"

namespace abyssal::python {
namespace {

class TorchGroup final : public ProcessGroup {
 public:
  TorchGroup(nb::object messenger, int rank) : messenger_(hold(std::move(messenger))) {
    seat_ = seat_among(exchange(whereabouts()), rank);
  }

  const Seat& seat() const override { return seat_; }
  std::optional<std::string> failure() const override {
    const std::lock_guard lock(mutex_);
    return failure_;
  }
  void suspect() override {}  // A death closes connections, which is noticed at once.

  // Nothing can be sent to a rank that isn't listening for it, so each reports its own complaint.
  bool leave(const std::string& complaint) override {
    std::vector<int32_t> dismissal;
    try {
      if (seat_.rank == 0 && has_model && complaint.empty()) broadcast(dismissal);
    } catch (const Error&) {  // The others have gone already.
    }
    left_ = true;
    return false;
  }

  void abandon(const std::string& complaint) override {
    const std::lock_guard lock(mutex_);
    if (!failure_) failure_ = complaint;
  }

  void broadcast(std::vector<int32_t>& message) override {
    send([&] {
      const nb::bytes received(
          messenger_->attr("broadcast")(nb::bytes(message.data(), 4 * message.size())));
      message.resize(received.size() / 4);
      std::memcpy(message.data(), received.data(), received.size());
    });
  }

  std::vector<std::string> exchange(const std::string& text) override {
    std::vector<std::string> texts;
    send([&] {
      for (const nb::handle each :
           messenger_->attr("exchange")(nb::bytes(text.data(), text.size())))
        texts.emplace_back(nb::bytes(each).c_str(), nb::len(each));
    });
    return texts;
  }

  void await(const std::function<Poll()>& /*poll*/) override { refuse(); }
  std::unique_ptr<Communicator> host_communicator(ThreadPool& /*pool*/) override { refuse(); }

 private:
  [[noreturn]] static void refuse() { fail("torchrun's ranks serve only PyTorch devices"); }

  template <typename Send>
  void send(const Send& send) {
    if (const std::optional<std::string> reason = failure()) fail(*reason);
    require(!left_ && !is_forked(), "this process is not part of the job");
    const nb::gil_scoped_acquire gil;
    try {
      send();
    } catch (const nb::python_error& error) {
      fail("a rank has died or stopped answering: ", quote(message_of(error)));
    }
  }

  Held messenger_;
  Seat seat_;
  std::atomic<bool> left_ = false;
  mutable std::mutex mutex_;
  std::optional<std::string> failure_;
};

}  // namespace

void bind_torch_group(nb::module_& module) {
  module.def("join_through", [](nb::object messenger, int rank) -> std::shared_ptr<Ranks> {
    return std::make_shared<TorchGroup>(std::move(messenger), rank);
  });
}

}  // namespace abyssal::python
