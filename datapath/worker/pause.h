#pragma once

#include <list>
#include <memory>
#include <vector>

#include "datapath/worker/worker.h"
#include "protocol/assert.h"

namespace verbsd::datapath {

// The control thread's only way to a worker's state. It holds the worker between two bursts, and
// its holder may do whatever the worker could. A sleeping worker is woken only if the pause leaves
// work behind. Pauses may nest.
class Pause {
 public:
  explicit Pause(Worker& worker) : worker_(worker) { worker_.BeginPause(); }
  Pause(Pause&&) = delete;
  ~Pause() { worker_.EndPause(); }

  Worker& worker() const { return worker_; }
  WorkerParts& operator*() const { return worker_.parts_; }
  WorkerParts* operator->() const { return &worker_.parts_; }

 private:
  Worker& worker_;
};

// Holds every worker, for changing what they share.
class PauseAll {
 public:
  explicit PauseAll(Workers& workers) {
    for (Worker& worker : workers) pauses_.emplace_back(worker);
  }

 private:
  std::list<Pause> pauses_;
};

// Owns an object that a worker uses. Reaching it or destroying it takes a pause of that worker.
template <typename T>
class WorkerOwned {
 public:
  WorkerOwned() = default;
  WorkerOwned(const Pause& pause, std::unique_ptr<T> object)
      : object_(object.release(), {&pause.worker()}) {}

  T& Get(const Pause& pause) const {
    VERBSD_ASSERT(&pause.worker() == object_.get_deleter().worker);
    return *object_;
  }

 private:
  struct Deleter {
    void operator()(T* object) const {
      const Pause pause(*worker);
      delete object;
    }
    Worker* worker;
  };

  std::unique_ptr<T, Deleter> object_;
};

// Owns one such object on each worker.
template <typename T>
class PerWorker {
 public:
  // `make` takes a Pause, and returns a unique_ptr to that worker's object.
  PerWorker(Workers& workers, auto make) : workers_(workers) {
    for (Worker& worker : workers) {
      const Pause pause(worker);
      objects_.emplace_back(pause, make(pause));
    }
  }

  T& Get(const Pause& pause) const { return objects_[pause.worker().index()].Get(pause); }

  // Pauses each worker in turn.
  void ForEach(auto visit) const {
    for (Worker& worker : workers_) {
      const Pause pause(worker);
      visit(Get(pause));
    }
  }

 private:
  Workers& workers_;
  std::vector<WorkerOwned<T>> objects_;
};

}  // namespace verbsd::datapath
