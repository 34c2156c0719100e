//! Asynchronous events, and completion channels.

use super::Objects;
use super::event_file::EventFile;
use crate::emulator::environment::Pipe;
use crate::ids::{ContextId, Handle};
use crate::topology::DeviceId;
use crate::verbs::AsyncEvent;

impl Objects {
    pub fn create_channel(&mut self, id: ContextId, pipe: Box<dyn Pipe>) {
        let channels = &mut self.context_mut(id).channels;
        // Destroying a channel is a plain `close`. Looking for those before the table grows keeps the mean cost flat.
        if channels.len() == channels.capacity() {
            channels.retain(|_, channel| channel.has_reader());
            channels.shrink_to(2 * channels.len());
            channels.reserve(channels.len() / 2 + 4);
        }
        channels.insert(pipe.inode(), EventFile::new(pipe, size_of::<u64>()));
    }

    /// Does something to one of a context's event files, and notes if that leaves events waiting.
    fn with_file<T: Default>(
        &mut self,
        id: ContextId,
        channel: Option<u64>,
        action: impl FnOnce(&mut EventFile) -> T,
    ) -> T {
        let Some(context) = self.contexts.get_mut(&id) else { return T::default() };
        let Some(file) = channel.map_or(Some(&mut context.events), |inode| context.channels.get_mut(&inode)) else {
            return T::default();
        };
        let result = action(file);
        if file.has_backlog() {
            self.backlogged.insert((id, channel));
        }
        result
    }

    /// Sends a completion event.
    pub(super) fn notify(&mut self, id: ContextId, channel: u64, cookie: u64) {
        self.with_file(id, Some(channel), |file| file.send(&cookie.to_ne_bytes()));
    }

    /// Sends an asynchronous event about an object, or with `element` a port's number about the device.
    pub(super) fn raise(&mut self, id: ContextId, event: AsyncEvent, object: Option<Handle>, element: u64) {
        self.journal.event(self.subject_in(id, object), event);
        self.with_file(id, None, |file| file.send(&event.record(element)));
    }

    /// Sends an event to every context of a device.
    pub fn raise_on_device(&mut self, device: DeviceId, event: AsyncEvent, port: u8) {
        let open: Vec<_> =
            self.contexts.iter().filter(|(_, context)| context.device == device).map(|(id, _)| *id).collect();
        for id in open {
            self.raise(id, event, None, port.into());
        }
    }

    /// Takes back an object's unread events, asynchronous or on a channel, and gives the number that were read.
    pub(super) fn withdraw_events(&mut self, id: ContextId, channel: Option<u64>, cookie: u64) -> u32 {
        self.with_file(id, channel, |file| file.withdraw(cookie))
    }

    pub fn has_backlog(&self) -> bool {
        !self.backlogged.is_empty()
    }

    /// Moves waiting events into their files. True if any fitted.
    pub fn flush_backlogs(&mut self) -> bool {
        let backlogged = std::mem::take(&mut self.backlogged);
        backlogged.into_iter().filter(|(id, channel)| self.with_file(*id, *channel, EventFile::flush)).count() != 0
    }
}
