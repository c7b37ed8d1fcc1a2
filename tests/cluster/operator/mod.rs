//! The operator's commands: the built binary against a real API server.

mod doctor;
mod errors;
mod longhorn;
mod longhorn_stand_in;
mod node_stand_in;
mod proxy;
mod reference;
mod release;
mod restore;
mod status;
mod sweep;
mod world;
