#include "daemon/verbsctl/supervisor.h"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <iostream>

#include <absl/strings/escaping.h>

namespace verbsd::verbsctl {

int Execute(char** program) {
  execvp(program[0], program);
  const int error = errno;
  std::cerr << "verbsctl: " << absl::CHexEscape(program[0]) << ": " << std::strerror(error) << '\n';
  return error == ENOENT ? 127 : 126;
}

// If SIGCHLD were ignored, the kernel would discard the child's status.
Supervisor::Supervisor() : former_child_handler_(std::signal(SIGCHLD, SIG_DFL)) {
  pthread_sigmask(SIG_BLOCK, nullptr, &former_mask_);
  signals_ =
      CatchSignals({SIGCHLD, SIGPIPE, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM});
}

// A blocked signal waits even if it is ignored, as SIGHUP is under nohup.
void Supervisor::StopIfAsked() {
  sigset_t pending{};
  sigpending(&pending);
  for (const int signal : {SIGHUP, SIGINT, SIGQUIT, SIGTERM}) {
    struct sigaction action {};
    sigaction(signal, nullptr, &action);
    if (sigismember(&pending, signal) == 1 && action.sa_handler != SIG_IGN) {
      throw std::runtime_error("a signal came before the program had started");
    }
  }
}

pid_t Supervisor::Spawn(char** program) const {
  StopIfAsked();
  const pid_t parent = getpid();
  const pid_t child = CheckCall(fork(), "starting the program");
  if (child != 0) return child;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  (void)std::signal(SIGCHLD, former_child_handler_);
  pthread_sigmask(SIG_SETMASK, &former_mask_, nullptr);
  _exit(getppid() == parent ? Execute(program) : 1);
}

int Supervisor::Await(pid_t child, const std::vector<int>& fds,
                      const std::function<bool(int)>& on_readable) const {
  std::vector<pollfd> watched{{signals_.get(), POLLIN}};
  for (const int fd : fds) watched.push_back({fd, POLLIN});
  for (;;) {
    // Process 1 also has orphans to reap.
    int status = 0;
    for (pid_t ended = 0; (ended = waitpid(-1, &status, WNOHANG)) > 0;) {
      if (ended == child) return status;
    }
    if (poll(watched.data(), watched.size(), -1) < 0) continue;
    for (pollfd& each : std::span(watched).subspan(1)) {
      if (each.revents != 0 && !on_readable(each.fd)) each.fd = -1;
    }
    signalfd_siginfo signal{};
    if (watched[0].revents == 0 || read(signals_.get(), &signal, sizeof signal) < 0) continue;
    // A terminal's keys have reached the child already.
    const auto number = static_cast<int>(signal.ssi_signo);
    const bool is_key = signal.ssi_code == SI_KERNEL && (number == SIGINT || number == SIGQUIT);
    if (number != SIGCHLD && number != SIGPIPE && !is_key) kill(child, number);
  }
}

int Supervisor::ExitLike(int status) {
  if (WIFEXITED(status)) return WEXITSTATUS(status);
  const int signal = WTERMSIG(status);
  sigset_t only{};
  sigaddset(&only, signal);
  prctl(PR_SET_DUMPABLE, 0);  // A core file would replace the child's.
  (void)std::signal(signal, SIG_DFL);
  pthread_sigmask(SIG_UNBLOCK, &only, nullptr);
  kill(getpid(), signal);
  return 128 + signal;
}

}  // namespace verbsd::verbsctl
