//! Lists of accesses whose length is known only at run time.

use std::ops::{Deref, DerefMut};

use super::{
    View,
    bind::{Bind, Prepared, Visit, Visitor},
    few::Few,
};
use crate::graph::binder::Binder;

/// Any number of accesses of one type. Unlike a `Vec`, which also works, a short list allocates nothing.
///
/// ```
/// # let flow = tasklane::Runtime::new()?.flow();
/// let (terms, sum) = ([1, 2, 3].map(|term| flow.own(term)), flow.own(0));
/// let reads = tasklane::each(terms.iter().map(|term| term.read()));
/// flow.task((reads, sum.write())).run(|(terms, sum)| *sum = terms.into_iter().sum());
/// assert_eq!(*flow.read(sum)?, 6);
/// # Ok::<(), tasklane::Error>(())
/// ```
#[inline]
pub fn each<A>(accesses: impl IntoIterator<Item = A>) -> List<A> {
    List(accesses.into_iter().collect())
}

/// The accesses that [`each`] gathers.
#[derive(Debug)]
#[must_use = "an access does nothing until it is given to a task"]
pub struct List<A>(Few<A>);

/// The views of a list of accesses, in its order.
#[derive(Debug)]
pub struct Views<V>(Few<V>);

impl<V> Views<V> {
    #[inline]
    pub(crate) fn collect(views: impl Iterator<Item = V>) -> Self {
        Self(views.collect())
    }
}

impl<V> Deref for Views<V> {
    type Target = [V];

    #[inline]
    fn deref(&self) -> &[V] {
        &self.0
    }
}

impl<V> DerefMut for Views<V> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [V] {
        &mut self.0
    }
}

impl<V> IntoIterator for Views<V> {
    type Item = V;
    type IntoIter = IntoViews<V>;

    #[inline]
    fn into_iter(self) -> IntoViews<V> {
        IntoViews(self.0.into_small_vec().into_iter())
    }
}

/// The iterator over [`Views`].
#[derive(Debug)]
pub struct IntoViews<V>(smallvec::IntoIter<[V; 4]>);

impl<'a, V> IntoIterator for &'a Views<V> {
    type Item = &'a V;
    type IntoIter = std::slice::Iter<'a, V>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl<'a, V> IntoIterator for &'a mut Views<V> {
    type Item = &'a mut V;
    type IntoIter = std::slice::IterMut<'a, V>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter_mut()
    }
}

impl<V> Iterator for IntoViews<V> {
    type Item = V;

    #[inline]
    fn next(&mut self) -> Option<V> {
        self.0.next()
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.0.size_hint()
    }
}

impl<V> DoubleEndedIterator for IntoViews<V> {
    fn next_back(&mut self) -> Option<V> {
        self.0.next_back()
    }
}

impl<V> ExactSizeIterator for IntoViews<V> {}

macro_rules! list {
    ($list:ident, $this:ident => $accesses:expr) => {
        impl<'a, A: View<'a>> View<'a> for $list<A> {
            type Out = Views<A::Out>;
        }

        impl<'s, A: Bind<'s>> Bind<'s> for $list<A> {
            type Grant = Few<A::Grant>;

            #[inline(always)]
            fn bind(&$this, binder: &mut Binder<'_>) -> Option<Self::Grant> {
                let accesses: &[A] = &$accesses;
                let grants: Few<_> = accesses.iter().filter_map(|access| access.bind(binder)).collect();
                (grants.len() == accesses.len()).then_some(grants)
            }

            #[inline(always)]
            fn visit(&mut $this, visitor: &mut Visitor<impl Visit>) {
                $accesses.iter_mut().for_each(|access| access.visit(visitor));
            }

            #[inline]
            fn view<'a>(grants: &'a mut Self::Grant, prepared: Prepared<'a>) -> <Self as View<'a>>::Out
            where
                Self: 'a,
            {
                Views(grants.iter_mut().map(|grant| A::view(grant, prepared)).collect())
            }
        }
    };
}

list!(List, self => self.0);
list!(Vec, self => self);
