//! Events that cross from one host to another.
//!
//! An event with `push=` is offered at an [`Endpoint`], with its format. One with `pull=` is taken from there,
//! moved to this machine's clock, and merged with the local events. A run of `perfscope_analyzers` makes the
//! links, with these [`LinkOptions`], and a [`Peer`] says where a pulled event comes from.
//!
//! The same link carries a whole recording the other way, from a [`Transfer`] to an [`Inbox`].

mod batch;
mod clock;
mod description;
mod dial;
mod door;
mod endpoint;
mod fetch;
mod inbox;
mod lane;
mod link;
mod options;
mod pull;
mod push;
mod replay;
mod serve;
mod stacks;
mod tls;
mod transfer;
mod vm;
mod wire;

pub use self::endpoint::Endpoint;
pub use self::inbox::Inbox;
pub use self::options::LinkOptions;
#[doc(hidden)]
pub use self::pull::{Merged, Peers, Pull};
pub use self::pull::{Peer, PeerTotals};
#[doc(hidden)]
pub use self::push::Pusher;
pub use self::transfer::Transfer;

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
