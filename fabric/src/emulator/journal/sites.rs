//! Where programs made their objects and requests, as far as they were asked to say.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use crate::ids::{Handle, Id, QpId};
use crate::site::CallSite;

/// The requests of one call of `ibv_post_send`, by their positions in the send queue.
struct Post {
    first: u32,
    end: u32,
    site: CallSite,
}

/// A call of a program.
#[derive(Default)]
struct Call {
    pid: u32,
    /// What the program did there, such as `called` or `polled`.
    done: &'static str,
    site: CallSite,
}

#[derive(Default)]
struct Known {
    current: Call,
    created: FxHashMap<Handle, CallSite>,
    posts: FxHashMap<QpId, VecDeque<Post>>,
}

/// The call sites of a fabric. Every copy is the same.
#[derive(Clone, Default)]
pub struct Sites(Rc<RefCell<Known>>);

/// While it lives, one call of a program is the reason for whatever happens.
#[must_use = "the call is current only until this is dropped"]
pub struct During {
    sites: Sites,
    outer: Call,
}

impl Drop for During {
    fn drop(&mut self) {
        self.sites.0.borrow_mut().current = std::mem::take(&mut self.outer);
    }
}

fn is_before(position: u32, other: u32) -> bool {
    (position.wrapping_sub(other) as i32) < 0
}

impl Sites {
    /// Makes a call the current one. `done` is the word for it in a finding.
    pub fn during(&self, pid: u32, done: &'static str, site: CallSite) -> During {
        During {
            outer: std::mem::replace(&mut self.0.borrow_mut().current, Call { pid, done, site }),
            sites: self.clone(),
        }
    }

    /// Makes the post of a request the current call.
    pub fn during_request(&self, pid: u32, qp_id: QpId, position: u32) -> During {
        self.during(pid, "posted", self.posted(qp_id, position))
    }

    /// The call that is being served, or the post of the request that is being executed.
    pub fn current(&self) -> CallSite {
        self.0.borrow().current.site.clone()
    }

    /// The process that made that call.
    pub fn process(&self) -> u32 {
        self.0.borrow().current.pid
    }

    /// The same as the end of a finding, such as `; posted in main (a.c:7)`. Empty if it is unknown.
    pub fn current_in_words(&self) -> String {
        let Call { done, site, .. } = &self.0.borrow().current;
        site.after(&format!("; {done}"))
    }

    pub fn created(&self, object: impl Into<Handle>) -> CallSite {
        self.0.borrow().created.get(&object.into()).cloned().unwrap_or_default()
    }

    /// Where the request at a position of a send queue was posted. That is known for as long as it has its slot.
    pub fn posted(&self, qp_id: QpId, position: u32) -> CallSite {
        let known = self.0.borrow();
        let post = known
            .posts
            .get(&qp_id)
            .and_then(|posts| posts.get(posts.partition_point(|post| !is_before(position, post.end))));
        post.filter(|post| !is_before(position, post.first)).map(|post| post.site.clone()).unwrap_or_default()
    }

    /// The current call has made an object.
    pub fn note_created(&self, object: Handle) {
        let site = self.current();
        if !site.is_unknown() {
            self.0.borrow_mut().created.insert(object, site);
        }
    }

    /// The current call has posted those of the requests from `first` to before `end` that no earlier call has.
    pub fn note_posted(&self, qp_id: QpId, (first, end): (u32, u32), capacity: u32) {
        let (site, posts) = (self.current(), &mut self.0.borrow_mut().posts);
        if site.is_unknown() || first == end {
            return;
        }
        let posts = posts.entry(qp_id).or_default();
        while posts.front().is_some_and(|post| end.wrapping_sub(post.end) >= capacity) {
            posts.pop_front();
        }
        if posts.back().is_none_or(|post| is_before(post.end, end)) {
            posts.push_back(Post { first, end, site });
        }
    }

    pub fn forget(&self, object: Handle) {
        let mut known = self.0.borrow_mut();
        known.created.remove(&object);
        known.posts.remove(&QpId::of(object));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_keeps_the_site_of_its_own_post_until_its_slot_is_used_again() {
        let (sites, qp_id) = (Sites::default(), QpId::of(Handle(1)));
        let places = [CallSite::here(), CallSite::here(), CallSite::here()];
        let post = |place: usize, positions| {
            let _call = sites.during(1, "posted", places[place].clone());
            sites.note_posted(qp_id, positions, 4);
        };
        post(0, (u32::MAX, 1));
        post(1, (0, 2));
        let found = [u32::MAX, 0, 1, 2].map(|position| sites.posted(qp_id, position));
        assert_eq!(found, [places[0].clone(), places[0].clone(), places[1].clone(), CallSite::default()]);
        post(2, (2, 5));
        assert!(sites.posted(qp_id, u32::MAX).is_unknown() && sites.current().is_unknown());
    }
}
