//! `push=` and `pull=`.
mod access;
mod caps;
mod files;
mod flight;
mod frames;
mod links;
mod planted;
mod rig;
mod stored;
mod virtio;
