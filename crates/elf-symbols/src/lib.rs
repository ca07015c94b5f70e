//! Names, lines, inlines and stack unwinding for Linux processes and kernels.
