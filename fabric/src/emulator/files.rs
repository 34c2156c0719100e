//! The open connections, and the device file that each stands for.

use rustc_hash::FxHashMap;

use super::environment::Peer;
use super::grace::Wait;
use crate::control::FileKind;
use crate::ids::{ContextId, FileId};
use crate::site::CallSite;
use crate::topology::{DeviceId, NodeId};
use crate::{VerbError, cm, verb_error};

pub struct File {
    pub peer: Peer,
    /// What it stands for, once it has said.
    pub opened: Option<(FileKind, Option<NodeId>)>,
    /// The device that was opened through it. The id stays when the file is revoked, though the context is gone.
    pub context: Option<ContextId>,
    /// Why its verbs fail from now on.
    pub revoked: Option<&'static str>,
    /// The threads that were still copying when it was revoked. No reply goes out before they have left, because the
    /// program takes any answer to `ibv_dereg_mr` or `ibv_close_device` as leave to reuse the memory.
    pub leaving: Wait,
    pub cm_calls: CmCalls,
}

/// What a survey needs to know of an event channel's past commands.
#[derive(Default)]
pub struct CmCalls {
    /// The call that began each id's latest wait.
    pub began: FxHashMap<cm::Handle, CallSite>,
    /// The latest id to be destroyed, the address that its events carried, and the call.
    pub released: Option<(cm::Handle, u64, CallSite)>,
}

impl File {
    pub fn check_live(&self) -> Result<(), VerbError> {
        self.revoked.map_or(Ok(()), |why| Err(VerbError::new(libc::EIO, why)))
    }

    pub fn live_context(&self) -> Result<ContextId, VerbError> {
        self.check_live()?;
        self.context.ok_or_else(|| verb_error!(EINVAL, "the file is no open device"))
    }

    pub fn device(&self) -> Option<DeviceId> {
        match self.opened? {
            (FileKind::Uverbs(index), Some(node)) => Some(DeviceId { node, index }),
            _ => None,
        }
    }
}

#[derive(Default)]
pub struct Files(FxHashMap<FileId, File>);

fn not_connected() -> VerbError {
    verb_error!(EBADF, "the file is closed")
}

impl Files {
    pub fn connect(&mut self, id: FileId, peer: Peer) {
        self.0.insert(
            id,
            File {
                peer,
                opened: None,
                context: None,
                revoked: None,
                leaving: Wait::default(),
                cm_calls: CmCalls::default(),
            },
        );
    }

    pub fn remove(&mut self, id: FileId) {
        self.0.remove(&id);
    }

    pub fn get(&self, id: FileId) -> Result<&File, VerbError> {
        self.0.get(&id).ok_or_else(not_connected)
    }

    pub fn get_mut(&mut self, id: FileId) -> Result<&mut File, VerbError> {
        self.0.get_mut(&id).ok_or_else(not_connected)
    }

    pub fn all(&self) -> impl Iterator<Item = &File> {
        self.0.values()
    }

    pub fn context_of(&self, id: FileId) -> Result<ContextId, VerbError> {
        self.get(id)?.live_context()
    }

    pub fn on_node(&self, node: NodeId, wanted: impl Fn(FileKind) -> bool) -> Vec<FileId> {
        let wanted = |file: &File| file.opened.is_some_and(|(kind, on)| on == Some(node) && wanted(kind));
        self.0.iter().filter(|(_, file)| wanted(file)).map(|(id, _)| *id).collect()
    }
}
