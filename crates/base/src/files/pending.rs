//! Files that appear whole or not at all.

use std::fs::File;
use std::io::{self, BufWriter, Seek, Write};

use super::{Place, Readers};

/// A file that is removed unless it is published. It has no name until then, so that a run that is
/// killed leaves nothing, or else a temporary one where the file system needs that.
#[derive(Debug)]
pub struct Pending {
    place: Place,
    readers: Readers,
    /// Made at the first write.
    temporary: Option<(Option<Place>, BufWriter<File>)>,
}

impl Pending {
    /// Fails now if publishing would fail for want of leave to write there.
    pub fn new(place: Place, readers: Readers) -> io::Result<Self> {
        place.check_replaceable().map(|()| Self { place, readers, temporary: None })
    }

    fn open(&mut self) -> io::Result<&mut (Option<Place>, BufWriter<File>)> {
        match self.temporary {
            Some(ref mut open) => Ok(open),
            None => {
                let (name, file) = match self.place.unnamed(self.readers) {
                    Ok(file) => (None, file),
                    Err(_) => {
                        named(&self.place, self.readers).map(|made| (Some(made.0), made.1))?
                    }
                };
                Ok(self.temporary.insert((name, BufWriter::with_capacity(1 << 16, file))))
            }
        }
    }

    /// Gives the file its name, in place of what had it.
    pub fn publish(mut self) -> io::Result<()> {
        let (place, readers) = (self.place.clone(), self.readers);
        let (name, writer) = self.open()?;
        writer.flush()?;
        let file = writer.get_mut();
        let name = match name {
            Some(name) => name,
            None => match place.under_free_name(|name| name.link(file)) {
                Ok((linked, ())) => name.insert(linked),
                // As where /proc is not mounted.
                Err(_) => {
                    let (copied, mut copy) = named(&place, readers)?;
                    let name = name.insert(copied);
                    file.rewind().and_then(|()| io::copy(file, &mut copy)).map(|_| name)?
                }
            },
        };
        if !name.rename_to(&place)? {
            return Err(io::ErrorKind::NotFound.into());
        }
        self.temporary = None;
        Ok(())
    }
}

fn named(beside: &Place, readers: Readers) -> io::Result<(Place, File)> {
    beside.under_free_name(|name| name.create_new(readers))
}

impl Write for Pending {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.open()?.1.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.open()?.1.flush()
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        if let Some((Some(name), _)) = &self.temporary {
            let _ = name.remove();
        }
    }
}
