//! What an expression runs on: the event, and the world outside it.

/// What expressions and printers ask of their caller. Every method has a default that knows nothing.
pub trait Environment {
    /// The kernel symbol that holds `address`, and the offset into it.
    fn kernel_symbol(&mut self, address: u64) -> Option<(&str, u64)> {
        let _ = address;
        None
    }

    /// The constant string at `address` in the kernel, as `printk_formats` lists them.
    fn kernel_string(&mut self, address: u64) -> Option<&[u8]> {
        let _ = address;
        None
    }

    /// The name of a task.
    fn task_name(&mut self, pid: i32) -> Option<&[u8]> {
        let _ = pid;
        None
    }

    /// The name of a system call on the traced machine.
    fn syscall_name(&mut self, number: i64) -> Option<&str> {
        let _ = number;
        None
    }

    /// Takes the output of `printf`, which may hold hostile text from the event.
    fn print(&mut self, text: &[u8]) {
        let _ = text;
    }

    /// Runs a program for `system`, and gives its exit status. `argv` is never empty, and must not be
    /// handed to a shell. `None` says that this caller runs no programs, which fails the expression.
    fn run(&mut self, argv: &[Vec<u8>]) -> Option<i32> {
        let _ = argv;
        None
    }
}

/// The [`Environment`] that knows nothing and does nothing.
#[derive(Clone, Copy, Debug, Default)]
pub struct NoEnvironment;

impl Environment for NoEnvironment {}

/// One event, as an expression sees it.
#[derive(Clone, Copy, Debug)]
pub struct Input<'a> {
    pub(crate) payload: &'a [u8],
    pub(crate) cpu: u32,
    pub(crate) pid: i32,
    pub(crate) variables: &'a [i64],
}

impl<'a> Input<'a> {
    /// An event's payload, common fields included.
    #[inline]
    pub fn new(payload: &'a [u8]) -> Self {
        Self { payload, cpu: 0, pid: 0, variables: &[] }
    }

    /// Sets `_cpu`.
    #[inline]
    pub fn cpu(self, cpu: u32) -> Self {
        Self { cpu, ..self }
    }

    /// Sets `_pid`, the process id.
    #[inline]
    pub fn pid(self, pid: i32) -> Self {
        Self { pid, ..self }
    }

    /// Sets the extra variables, in the order that the [`Scope`](super::Scope) declared them.
    #[inline]
    pub fn variables(self, variables: &'a [i64]) -> Self {
        Self { variables, ..self }
    }
}

/// Why an expression has no value for an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum EvalError {
    /// `/` or `%` by zero.
    #[error("division by zero")]
    DivisionByZero,
    /// An index or pointer left its array, or the payload is shorter than its format says.
    #[error("read outside the array or the event")]
    OutOfBounds,
    /// The [`Input`] has fewer variables than the scope declared.
    #[error("a variable has no value here")]
    MissingVariable,
    /// Text was compared that the event only points to.
    #[error("the string is in kernel or user memory, not in the event")]
    UnknownString,
    /// [`Expression::eval`](super::Expression::eval) was called on text.
    #[error("the expression gives text, but a number is needed")]
    NotANumber,
    /// The environment runs no programs.
    #[error("system() cannot be used here")]
    CannotRun,
}
