//! Where the server calls us: the planner hooks, and the functions of sql/pg_winnow.sql.

mod activation;
mod foreign_write;
mod functions;
mod planner;
mod report;
mod statement;

pub fn install() {
    activation::watch();
    planner::install();
}
