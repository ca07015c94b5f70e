//! `push=` and `pull=`.

mod access;
mod files;
mod links;
mod planted;
mod rig;
mod virtio;
