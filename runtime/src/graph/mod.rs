//! What a task declares, and which earlier tasks it must follow.

mod access;
mod binder;
mod history;
pub(crate) mod journal;

pub use self::access::{
    Access, View,
    direct::{Exclusive, Read},
    list::{IntoViews, List, Views, each},
    reduce::{Reduce, Reduction},
    scratch::Scratch,
};
pub(crate) use self::{
    access::{
        bind::{Bind, Grant, Visitor},
        reducer::Reducer,
    },
    binder::Binder,
    history::{AccessGroup, Graph, History, Rights},
    journal::{Journal, JournalEntry, Message, Use},
};

#[rustfmt::skip]
pub(crate) use self::access::tuple::for_each_tuple;
