//! `top`, `num-dist`, `expr`, `sql` and `python`.

mod numbers;
mod planted;
mod python;
mod recorded;
mod sql;
mod sql_answers;
mod terminal;
mod top;
