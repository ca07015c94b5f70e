//! Parameters and variables: where they are at a place in the code, and of what type.
