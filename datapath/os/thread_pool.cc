#include "datapath/os/thread_pool.h"

#include <pthread.h>
#include <unistd.h>

#include <condition_variable>
#include <deque>
#include <fstream>
#include <mutex>
#include <optional>
#include <thread>

#include <absl/strings/str_cat.h>

namespace verbsd::datapath {
namespace {

// The state follows the thread's name, which is in parentheses. If it cannot be read, as when
// descriptors have run out, the thread is taken to sleep.
bool IsRunnable(pid_t thread) {
  std::string stat;
  std::getline(std::ifstream(absl::StrCat("/proc/self/task/", thread, "/stat")), stat);
  return stat.find(") R ") != std::string::npos;
}

}  // namespace

StallDetector::StallDetector() : thread_(gettid()) {
  pthread_getcpuclockid(pthread_self(), &cpu_clock_);
}

// A call can also stall without sleeping. One that ends just after its client has exited is left
// to free the client's whole address space.
bool StallDetector::HasStalled(uint64_t call) {
  if (std::exchange(call_, call) != call) {
    cpu_time_.reset();
    return false;
  }
  timespec used{};
  clock_gettime(cpu_clock_, &used);
  const Duration cpu_time = std::chrono::seconds(used.tv_sec) + Duration(used.tv_nsec);
  if (!cpu_time_) cpu_time_ = cpu_time;
  return cpu_time - *cpu_time_ > kPatience || !IsRunnable(thread_);
}

struct ThreadPool::Shared {
  void Serve(std::function<void()> task) {
    pthread_setname_np(pthread_self(), "verbsd-spare");
    prepare();
    for (;;) {
      std::exchange(task, nullptr)();
      std::unique_lock lock(mutex);
      ++idle;
      posted.wait(lock, [&] { return closed || !tasks.empty(); });
      if (tasks.empty()) return;
      task = std::move(tasks.front());
      tasks.pop_front();
    }
  }

  std::function<void()> prepare;
  std::mutex mutex;
  std::condition_variable posted;
  std::deque<std::function<void()>> tasks;
  size_t idle = 0;  // The waiting threads that no task in the queue is meant for.
  bool closed = false;
};

ThreadPool::ThreadPool(std::function<void()> prepare) : shared_(std::make_shared<Shared>()) {
  shared_->prepare = std::move(prepare);
}

ThreadPool::~ThreadPool() {
  const std::lock_guard lock(shared_->mutex);
  shared_->closed = true;
  shared_->posted.notify_all();
}

bool ThreadPool::Post(std::function<void()> task) {
  if (std::unique_lock lock(shared_->mutex); shared_->idle != 0) {
    --shared_->idle;
    shared_->tasks.push_back(std::move(task));
    lock.unlock();
    shared_->posted.notify_one();
    return true;
  }
  try {
    std::thread(&Shared::Serve, shared_, std::move(task)).detach();
    return true;
  } catch (const std::system_error&) {
    return false;
  }
}

[[gnu::noinline]] bool ThreadPool::Call(const std::shared_ptr<BlockingCall>& call,
                                        Duration patience) {
  struct Progress {
    std::mutex mutex;
    std::condition_variable ended;
    std::optional<StallDetector> detector;  // It is there once the call has begun.
  };
  const auto progress = std::make_shared<Progress>();
  const auto task = [call, progress] {
    std::unique_lock lock(progress->mutex);
    progress->detector.emplace().HasStalled(1);
    lock.unlock();
    call->Run();
    call->running_.store(false, std::memory_order_release);
    lock.lock();  // The caller is now either yet to check, or waiting to be notified.
    lock.unlock();
    progress->ended.notify_one();
  };
  call->running_.store(true, std::memory_order_relaxed);
  if (!Post(task)) task();

  const auto has_ended = [&] { return !call->is_running(); };
  std::unique_lock lock(progress->mutex);
  while (!progress->ended.wait_for(lock, patience, has_ended)) {
    // A thread that has just ended its call sleeps too, since it waits for this lock.
    if (progress->detector && progress->detector->HasStalled(1)) return has_ended();
  }
  return true;
}

}  // namespace verbsd::datapath
