//! EXPLAIN's JSON.

use serde_json::Value;

pub struct Plan(pub Value);

impl Plan {
    pub fn nodes(&self) -> Vec<&Value> {
        let (mut nodes, mut pending) = (Vec::new(), vec![&self.0[0]["Plan"]]);
        while let Some(node) = pending.pop() {
            nodes.push(node);
            pending.extend(node["Plans"].as_array().into_iter().flatten().rev());
        }
        nodes
    }

    /// Our nodes from the top down, named as in the text format: `Parallel WinnowNotIn`.
    pub fn winnow_nodes(&self) -> Vec<(String, &Value)> {
        let named = |node: &Value| {
            let prefix = if node["Parallel Aware"] == true { "Parallel " } else { "" };
            Some(format!("{prefix}{}", node["Custom Plan Provider"].as_str()?))
        };
        self.nodes().into_iter().filter_map(|node| Some((named(node)?, node))).collect()
    }

    /// Their names, without the aggregates that most test queries end in.
    pub fn names(&self) -> Vec<String> {
        self.winnow_nodes()
            .into_iter()
            .map(|(name, _)| name)
            .filter(|name| !name.ends_with("WinnowAggregate"))
            .collect()
    }

    /// The same, without the nodes that serve stock's loops.
    pub fn joins(&self) -> Vec<String> {
        self.names()
            .into_iter()
            .filter(|name| name != "WinnowLookup" && !name.ends_with("WinnowAdaptiveJoin"))
            .collect()
    }

    /// The first of our nodes with this name, parallel or not, unless the name says parallel.
    pub fn node(&self, name: &str) -> &Value {
        let found = self
            .winnow_nodes()
            .into_iter()
            .find(|(known, _)| known == name || known.strip_prefix("Parallel ") == Some(name));
        found.unwrap_or_else(|| panic!("no {name} in {:#}", self.0)).1
    }

    pub fn count(&self, name: &str, field: &str) -> u64 {
        self.node(name)[field].as_u64().unwrap_or_else(|| panic!("no {field} in {:#}", self.node(name)))
    }
}
