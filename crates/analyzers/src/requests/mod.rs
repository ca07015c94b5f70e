//! System calls, block requests, KVM exits and nested calls, as pairs.
