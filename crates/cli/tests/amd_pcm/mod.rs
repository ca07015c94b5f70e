//! `perfscope amd-pcm`, with a stand-in for AMDuProfPcm. All values here are synthetic.
mod exporter;
mod limits;
mod parse_file;
mod prometheus;
mod rig;
mod unit;
