//! TLS around a link, where the feature `tls` is on.

use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;

use crate::Result;

/// A non-blocking stream of bytes. `flush` fails with `WouldBlock` while some wait inside it.
pub(super) trait Stream: Read + Write + Send {}

impl<T: Read + Write + Send> Stream for T {}

/// Puts a new TLS session around a socket.
pub(super) type Wrap = Box<dyn Fn(File) -> std::io::Result<Box<dyn Stream>> + Send>;

#[cfg(not(feature = "tls"))]
pub(super) fn server(_chain: &Path, _key: &Path) -> Result<Wrap> {
    Err(crate::Error::new(crate::ErrorKind::Unsupported, "this build lacks the feature `tls`"))
}

#[cfg(not(feature = "tls"))]
pub(super) fn client(authority: &Path, _host: &str) -> Result<Wrap> {
    server(authority, authority)
}

#[cfg(feature = "tls")]
pub(super) use self::rustls_sessions::{client, server};

#[cfg(feature = "tls")]
#[allow(deprecated, reason = "ring lacks post-quantum ciphers, but builds with only a C compiler")]
mod rustls_sessions {
    use std::fmt::Display;
    use std::io;
    use std::sync::Arc;

    use rustls::crypto::ring::default_provider;
    use rustls::pki_types::pem::PemObject;
    use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
    use rustls::{ClientConfig, ClientConnection, Connection, RootCertStore};
    use rustls::{ServerConfig, ServerConnection};

    use super::{File, Path, Read, Result, Stream, Wrap, Write};
    use crate::Error;

    fn unusable(path: &Path, cause: impl Display) -> Error {
        Error::input(format!("cannot use {} for TLS: {cause}", path.display()))
    }

    fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
        match CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>) {
            Ok(found) if found.is_empty() => Err(unusable(path, "it holds no PEM certificate")),
            found => found.map_err(|cause| unusable(path, cause)),
        }
    }

    pub(in super::super) fn server(chain: &Path, key: &Path) -> Result<Wrap> {
        let chain = certificates(chain)?;
        let secret = PrivateKeyDer::from_pem_file(key).map_err(|cause| unusable(key, cause))?;
        let config = ServerConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, secret));
        let config = Arc::new(config.map_err(|cause| unusable(key, cause))?);
        Ok(Box::new(move |socket| {
            session(ServerConnection::new(Arc::clone(&config)).map(Into::into), socket)
        }))
    }

    pub(in super::super) fn client(authority: &Path, host: &str) -> Result<Wrap> {
        let mut roots = RootCertStore::empty();
        for certificate in certificates(authority)? {
            roots.add(certificate).map_err(|cause| unusable(authority, cause))?;
        }
        let name = ServerName::try_from(host.to_owned())
            .map_err(|_| Error::usage(format!("no certificate can name the host '{host}'")))?;
        let builder = ClientConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()
            .map_err(|cause| unusable(authority, cause))?;
        let config = Arc::new(builder.with_root_certificates(roots).with_no_client_auth());
        Ok(Box::new(move |socket| {
            session(
                ClientConnection::new(Arc::clone(&config), name.clone()).map(Into::into),
                socket,
            )
        }))
    }

    fn session(
        tls: Result<Connection, rustls::Error>,
        socket: File,
    ) -> io::Result<Box<dyn Stream>> {
        Ok(Box::new(Session { tls: tls.map_err(io::Error::other)?, socket }))
    }

    struct Session {
        tls: Connection,
        socket: File,
    }

    impl Read for Session {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            loop {
                match self.tls.reader().read(buffer) {
                    Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {}
                    // The stream has an end of its own, so a missing close_notify hides nothing.
                    Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => return Ok(0),
                    outcome => return outcome,
                }
                self.tls.read_tls(&mut self.socket)?;
                if let Err(cause) = self.tls.process_new_packets() {
                    // The alert tells the peer why.
                    let _ = self.flush();
                    return Err(io::Error::new(io::ErrorKind::InvalidData, cause));
                }
            }
        }
    }

    impl Write for Session {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.flush()?;
            self.tls.writer().write(bytes)
        }

        fn flush(&mut self) -> io::Result<()> {
            while self.tls.wants_write() && self.tls.write_tls(&mut self.socket)? > 0 {}
            Ok(())
        }
    }
}
