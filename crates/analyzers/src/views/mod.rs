//! Views that fill a terminal: what they show, and what their keys do. They need the cargo feature `disassemble`.
//!
//! Each draws on a [`Screen`], which the program provides. [`browse`] shows a recording's call trees, [`LiveProfile`]
//! the same of a profile as it is taken, and [`LiveTop`] the table of [`Top`](crate::query::Top).

mod annotation;
mod browser;
mod canvas;
mod display;
mod keys;
mod live_profile;
mod live_top;
mod page;
mod painting;
mod recorded;
mod whole_run;

pub use self::canvas::Canvas;
pub use self::display::{Line, Screen, Style};
pub use self::keys::Key;
pub use self::live_profile::LiveProfile;
pub use self::live_top::LiveTop;
pub use self::recorded::browse;
