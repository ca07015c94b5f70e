//! Builds that a guest hands to its host, through a shared folder.
//!
//! The guest makes a folder in the queue and puts `request` in it. The host adds `files/`, then `answer`,
//! which is empty unless it holds an error.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::Value;

use crate::Workload;

/// Names the queue in a guest.
pub const QUEUE_VARIABLE: &str = "PERFSCOPE_BUILD_QUEUE";
/// Names the host's cache in a guest, where the user id may differ.
pub const CACHE_VARIABLE: &str = "PERFSCOPE_TESTKIT_CACHE";

const STALLS: &str = "stalls";

/// Long enough to download a kernel's headers.
const BUILD_LIMIT: Duration = Duration::from_secs(600);

/// The folder of compiled workloads.
pub fn cache() -> PathBuf {
    crate::cache::root()
}

/// Tells a guest how long its CPUs have waited for the host's, in all.
pub fn tell_stalls(queue: &Path, waited_ns: u64) -> io::Result<()> {
    publish(&queue.join(STALLS), &(waited_ns + crate::disturbance::stolen_ns()).to_string())
}

/// In a guest, what the host has last told.
pub(crate) fn stalls_ns() -> Option<u64> {
    let queue = PathBuf::from(std::env::var_os(QUEUE_VARIABLE)?);
    let mut told = None;
    // A read fails if the host replaces the file meanwhile.
    crate::wait_until("the host tells of stalls", || {
        told = fs::read_to_string(queue.join(STALLS)).ok().and_then(|text| text.parse().ok());
        told.is_some()
    });
    told
}

/// Has the host build `request`, and copies the result into `folder`.
pub(crate) fn build(request: &Value, folder: &Path) -> Result<(), String> {
    let queue =
        std::env::var_os(QUEUE_VARIABLE).ok_or("this is not a guest started by cargo xtask")?;
    let exchange = || {
        let job = tempfile::tempdir_in(queue)?.keep();
        publish(&job.join("request"), &request.to_string())?;
        crate::guard::poll(BUILD_LIMIT, || job.join("answer").exists());
        match fs::read_to_string(job.join("answer"))? {
            error if !error.is_empty() => Err(io::Error::other(error)),
            _ => copy_files(&job.join("files"), folder),
        }
    };
    exchange().map_err(|error| error.to_string())
}

/// Answers the requests now in `queue`. `build_module` turns a name and source text into the module's path.
pub fn serve(
    queue: &Path,
    build_module: impl Fn(&str, &str) -> Result<PathBuf, String>,
) -> io::Result<()> {
    for job in fs::read_dir(queue)? {
        let job = job?.path();
        let Ok(request) = fs::read(job.join("request")) else { continue };
        fs::remove_file(job.join("request"))?;
        let request: Value = serde_json::from_slice(&request)?;
        let built = match (
            Workload::from_request(&request),
            request["module"].as_str(),
            request["source"].as_str(),
        ) {
            (Some(workload), ..) => workload.compile(),
            (None, Some(name), Some(source)) => build_module(name, source),
            _ => Err("the request names nothing to build".to_owned()),
        };
        if let Some(folder) = built.as_ref().ok().and_then(|file| file.parent()) {
            copy_files(folder, &job.join("files"))?;
        }
        publish(&job.join("answer"), &built.err().unwrap_or_default())?;
    }
    Ok(())
}

fn publish(path: &Path, text: &str) -> io::Result<()> {
    let part = path.with_extension("part");
    fs::write(&part, text)?;
    fs::rename(part, path)
}

fn copy_files(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        if entry.path().is_file() && !entry.file_name().as_encoded_bytes().starts_with(b".") {
            fs::copy(entry.path(), to.join(entry.file_name()))?;
        }
    }
    Ok(())
}
