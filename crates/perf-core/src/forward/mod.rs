//! Events that cross from one host to another.
//!
//! A [`Pusher`] offers tracepoints at an [`Endpoint`], with their formats. [`Peers`] takes them in, moves
//! their times to this machine's clock, and merges them with the events of a local source.
//!
//! ```no_run
//! use perfscope_core::Source;
//! use perfscope_core::forward::{LinkOptions, Peers, Pull};
//!
//! let peers = Peers::connect(&[Pull::new("9900".parse()?)], &LinkOptions::default())?;
//! let source = peers.merge(None)?;
//! for event in &source.catalog().events {
//!     println!("the peer offers {}", event.name);
//! }
//! # Ok::<(), perfscope_core::Error>(())
//! ```

mod batch;
mod clock;
mod description;
mod endpoint;
mod fetch;
mod lane;
mod link;
mod options;
mod pull;
mod push;
mod replay;
mod serve;
mod tls;
mod vm;
mod wire;

pub use self::endpoint::Endpoint;
pub use self::options::LinkOptions;
pub use self::pull::{Merged, Peer, PeerTotals, Peers, Pull};
pub use self::push::Pusher;

/// Decodes all that a peer could send, and counts the messages. It is there for the fuzzer.
#[doc(hidden)]
pub fn count_messages(mut bytes: &[u8]) -> usize {
    let mut count = 0;
    while let Ok((Some(message), used)) = wire::next(bytes, wire::MAX_FRAME) {
        match message {
            wire::Message::Welcome { description, .. } => {
                drop(description::Description::decode(description));
            }
            wire::Message::Batch(_, items) => drop(batch::count(items)),
            _ => {}
        }
        (bytes, count) = (&bytes[used..], count + 1);
    }
    count
}
