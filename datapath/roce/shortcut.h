#pragma once

#include <cstdint>

namespace verbsd::datapath {

class Qp;
class SendRing;

// Carries out WRITEs between two QPs of one worker with one copy and no packet, where both ends are
// in shared pages. It stops at the first request that is anything else, or could fail, and leaves
// that to the state machines. Neither end's PSN moves. Returns how much of the budget it used.
// If the budget or the ring runs out, it closes the ring for the rest of the turn.
uint32_t TakeShortcut(Qp& qp, SendRing& ring, uint32_t budget);

}  // namespace verbsd::datapath
