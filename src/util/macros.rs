/// tower's three accessors, for a service whose `inner` field has the type `$inner`.
macro_rules! inner_accessors {
    ($inner:ty) => {
        /// A reference to the inner service.
        pub fn get_ref(&self) -> &$inner {
            &self.inner
        }

        /// A mutable reference to the inner service.
        pub fn get_mut(&mut self) -> &mut $inner {
            &mut self.inner
        }

        /// Unwraps the inner service.
        pub fn into_inner(self) -> $inner {
            self.inner
        }
    };
}

/// A `Debug` that prints only the type's name: it asks nothing of the type parameters and cannot
/// leak a key or a request. Use as `opaque_debug!(ResponseFuture<S, R> where S: Service<R>)`.
macro_rules! opaque_debug {
    ($name:ident $(<$($param:ident),+>)? $(where $($bounds:tt)+)?) => {
        impl$(<$($param),+>)? ::std::fmt::Debug for $name$(<$($param),+>)? $(where $($bounds)+)? {
            fn fmt(&self, f: &mut ::std::fmt::Formatter<'_>) -> ::std::fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    };
}

pub(crate) use {inner_accessors, opaque_debug};
