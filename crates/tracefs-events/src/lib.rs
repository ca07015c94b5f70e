//! Linux tracepoint formats, a compiled expression engine, ftrace control and trace.dat.
