//! The one state machine under the layer, the closure form and the HTTP layer.
//!
//! [`Flights`] finds the flight of a key. `State` decides under the flight's lock, and `Flight`
//! does what it decided once the lock is free. A [`Member`] is one caller's part in a flight.

mod alarm;
mod flight;
mod flights;
mod member;
#[cfg(test)]
mod races;
mod seats;
mod state;
mod work;

pub(crate) use flights::{Flights, Settings, flight_counters, flight_setters};
pub(crate) use member::{Member, Outcome, Turn};
pub(crate) use work::{BoxWork, work};
