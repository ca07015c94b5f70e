//! Analyzers that turn Linux kernel events into tables, flame graphs and heat maps.
