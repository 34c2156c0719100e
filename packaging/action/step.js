// Only a JavaScript action can have a step at the end of the job. The work is done by the scripts beside this file.
const { spawnSync } = require("node:child_process");

const script = process.env.STATE_home ? "stop" : "start";
process.exitCode = spawnSync("bash", [`${__dirname}/${script}`], { stdio: "inherit" }).status ?? 1;
