//! Hardware counters, breakpoints and lockups.
