// A Python object's hold on a core object, which one thread may close while another uses it.
#pragma once

#include <memory>
#include <mutex>
#include <utility>

#include "bindings/drop.hpp"
#include "bindings/gil.hpp"

namespace gpustream::bindings {

template <typename T>
class Borrowed;

template <typename T>
class Closable {
 public:
  explicit Closable(std::shared_ptr<T> object) noexcept : object_(std::move(object)) {}
  Closable(const Closable&) = delete;
  Closable& operator=(const Closable&) = delete;
  ~Closable() { Drop(object_); }

  // The object goes now, or with its last borrower.
  void Close() noexcept {
    std::unique_lock lock(lock_);
    closed_ = true;
    DropIfUnused(lock);
  }

 private:
  friend class Borrowed<T>;

  void DropIfUnused(std::unique_lock<ObjectLock>& lock) noexcept {
    if (!closed_ || borrowers_ > 0) return;
    std::shared_ptr<T> taken = std::move(object_);
    lock.unlock();
    Drop(taken);
  }

  std::shared_ptr<T> object_;
  int borrowers_ = 0;
  bool closed_ = false;
  ObjectLock lock_;
};

// Keeps an open object alive for one call, without the atomics of a shared_ptr copy. Made and
// destroyed with the GIL.
template <typename T>
class Borrowed {
 public:
  Borrowed(Closable<T>& owner, const char* if_closed) : owner_(owner) {
    const std::lock_guard lock(owner_.lock_);
    if (owner_.closed_) throw ClosedError(if_closed);
    ++owner_.borrowers_;
  }
  Borrowed(const Borrowed&) = delete;
  Borrowed& operator=(const Borrowed&) = delete;
  ~Borrowed() {
    std::unique_lock lock(owner_.lock_);
    --owner_.borrowers_;
    owner_.DropIfUnused(lock);
  }

  T& operator*() const noexcept { return *owner_.object_; }
  T* operator->() const noexcept { return owner_.object_.get(); }
  std::shared_ptr<T> Share() const noexcept { return owner_.object_; }

 private:
  Closable<T>& owner_;
};

}  // namespace gpustream::bindings
