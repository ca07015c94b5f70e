//! `top`, `num-dist`, `expr`, `sql` and `python`.

#![allow(clippy::unwrap_used)]

mod numbers;
mod planted;
mod python;
mod recorded;
mod sql;
mod sql_answers;
mod terminal;
mod top;
