//! Where the server calls us: the planner hooks, and the functions of sql/pg_winnow.sql.

mod activation;
mod chunks;
mod compare;
mod executor;
mod foreign_write;
mod functions;
mod observe;
mod planner;
mod report;
mod statement;
mod text;

pub fn install() {
    activation::watch();
    planner::install();
    executor::install();
}
