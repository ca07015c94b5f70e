//! Where tasks wait: states, run delay, time on and off the CPU.
