//! Small programs with known behaviour, compiled from source text.

use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};

use crate::{cache, host};

/// A program or library compiled once, and kept outside the clone under a hash of its source and flags.
///
/// The command is `cc -O1 -g -fno-omit-frame-pointer -pthread NAME.c FLAGS... -o NAME`, so a flag of
/// yours overrides a default one, and libraries link in order. The source stays beside the result.
#[derive(Clone, Debug, Hash)]
#[must_use = "nothing is compiled until `build`"]
pub struct Workload {
    name: String,
    compiler: String,
    defaults: Vec<String>,
    flags: Vec<String>,
    /// Name and text, the main source first.
    files: Vec<(String, String)>,
}

impl Workload {
    /// A C program. `name` is its file name, and so its task name.
    pub fn c(name: &str, source: &str) -> Self {
        Self::new(name, "cc", "c", source)
    }

    /// A C++ program.
    pub fn cpp(name: &str, source: &str) -> Self {
        Self::new(name, "c++", "cpp", source)
    }

    /// A Go program. Its flags are those of `go build`, and it uses cgo only if it imports "C".
    pub fn go(name: &str, source: &str) -> Self {
        Self::new(name, "go", "go", source).no_default_flags()
    }

    /// A program for any compiler that takes `SOURCE -o NAME`; `rustc` needs [`Workload::no_default_flags`].
    pub fn new(name: &str, compiler: &str, extension: &str, source: &str) -> Self {
        Self {
            name: name.into(),
            compiler: compiler.into(),
            defaults: ["-O1", "-g", "-fno-omit-frame-pointer", "-pthread"].map(String::from).into(),
            flags: Vec::new(),
            files: vec![(format!("{name}.{extension}"), source.into())],
        }
    }

    /// Uses another compiler, such as `clang`.
    pub fn compiler(mut self, compiler: &str) -> Self {
        self.compiler = compiler.into();
        self
    }

    /// Adds a flag.
    pub fn flag(self, flag: impl Into<String>) -> Self {
        self.flags([flag.into()])
    }

    /// Adds flags.
    pub fn flags(mut self, flags: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.flags.extend(flags.into_iter().map(|flag| flag.as_ref().to_owned()));
        self
    }

    /// Passes only the flags that were added.
    pub fn no_default_flags(mut self) -> Self {
        self.defaults.clear();
        self
    }

    /// Puts another file beside the source: a header, or a second source to be named in a flag.
    pub fn file(mut self, name: &str, text: &str) -> Self {
        self.files.push((name.into(), text.into()));
        self
    }

    /// Compiles it unless that was done before, and returns its path. Copy the file before changing it.
    #[track_caller]
    pub fn build(&self) -> PathBuf {
        match self.compile() {
            Ok(program) => program,
            Err(error) => panic!("cannot compile {}: {error}", self.name),
        }
    }

    fn to_request(&self) -> Value {
        json!({ "workload": [self.name, self.compiler, self.defaults, self.flags, self.files] })
    }

    pub(crate) fn from_request(request: &Value) -> Option<Self> {
        let (name, compiler, defaults, flags, files) =
            serde_json::from_value(request["workload"].clone()).ok()?;
        Some(Self { name, compiler, defaults, flags, files })
    }

    fn command(&self) -> Command {
        let (mut command, (source, text)) = (Command::new(&self.compiler), &self.files[0]);
        if std::path::Path::new(source).extension().is_some_and(|extension| extension == "go") {
            let uses_cgo = if text.contains("import \"C\"") { "1" } else { "0" };
            command.env("CGO_ENABLED", uses_cgo).env("CC", "cc").env_remove("GOROOT");
            command.arg("build").args(&self.flags).args(["-o", &self.name, source]);
        } else {
            command.args(&self.defaults).arg(source).args(&self.flags).args(["-o", &self.name]);
        }
        command
    }

    pub(crate) fn compile(&self) -> Result<PathBuf, String> {
        // Debug information records the folder, so compile in the final one and mark the end with a file.
        let folder = cache::entry(&self.name, self, |folder| {
            let write = |(name, text): &(String, String)| std::fs::write(folder.join(name), text);
            self.files.iter().try_for_each(write).map_err(|error| error.to_string())
        })?;
        let done = folder.join(".built");
        if !done.exists() {
            let lock =
                std::fs::File::create(folder.join(".lock")).map_err(|error| error.to_string())?;
            lock.lock().map_err(|error| error.to_string())?;
            if !done.exists() {
                // The host compiles in a fraction of an emulated guest's time, but cannot see files made in the guest.
                if host::build(&self.to_request(), &folder).is_err() {
                    run_tool(self.command().current_dir(&folder))?;
                }
                std::fs::write(done, "").map_err(|error| error.to_string())?;
            }
        }
        Ok(folder.join(&self.name))
    }
}

/// In a guest: the path of `NAME.ko`, built from C source for the running kernel. Load it with `insmod`.
#[track_caller]
pub fn kernel_module(name: &str, source: &str) -> PathBuf {
    let request = json!({ "module": name, "source": source });
    match cache::entry(name, request.to_string(), |folder| host::build(&request, folder)) {
        Ok(folder) => folder.join(format!("{name}.ko")),
        Err(error) => panic!("cannot build the module {name}: {error}"),
    }
}

/// Runs a build tool, giving its complaints as the error.
pub(crate) fn run_tool(command: &mut Command) -> Result<(), String> {
    let output = command.output().map_err(|error| format!("{command:?}: {error}"))?;
    if output.status.success() {
        return Ok(());
    }
    Err(format!("{command:?}: {}\n{}", output.status, String::from_utf8_lossy(&output.stderr)))
}
