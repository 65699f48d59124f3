"""What the router reports: metrics, request timelines, the status page, and the report for the operator."""
