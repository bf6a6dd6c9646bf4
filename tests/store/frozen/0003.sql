BEGIN TRANSACTION;
CREATE TABLE autotune_measurements (
	arch TEXT NOT NULL,
	op TEXT NOT NULL,
	kind TEXT NOT NULL,
	problem TEXT NOT NULL,
	device TEXT NOT NULL,
	triton TEXT NOT NULL,
	source TEXT NOT NULL,
	config TEXT NOT NULL,
	date TEXT NOT NULL,
	evidence TEXT NOT NULL,
	PRIMARY KEY (arch, op, kind, problem, device, triton, source, config)
)
 WITHOUT ROWID

;
INSERT INTO "autotune_measurements" VALUES('sm90','toy','{"dtype":"bf16"}','{"dtype":"bf16","size":1}','{"arch":"sm90","multiprocessors":132,"name":"NVIDIA H100 80GB HBM3","shared_memory":232448}','3.6.0','abc','{"tile":32}','2025-01-01T00:00:00.000000Z','{"message":"an illegal access","status":"crashed"}');
CREATE TABLE autotune_version (
	version_num VARCHAR(32) NOT NULL,
	CONSTRAINT autotune_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "autotune_version" VALUES('0003');
CREATE TABLE autotune_winners (
	arch TEXT NOT NULL,
	op TEXT NOT NULL,
	kind TEXT NOT NULL,
	problem TEXT NOT NULL,
	device TEXT NOT NULL,
	triton TEXT NOT NULL,
	source TEXT NOT NULL,
	config TEXT NOT NULL,
	date TEXT NOT NULL,
	evidence TEXT NOT NULL,
	PRIMARY KEY (arch, op, kind, problem, device, triton, source, config)
)
 WITHOUT ROWID

;
INSERT INTO "autotune_winners" VALUES('sm86','toy','{"dtype":"bf16"}','{"dtype":"bf16","size":1}','{"arch":"sm86","multiprocessors":28,"name":"","shared_memory":101376}','3.7.0','def','{"tile":16}','2025-01-01T00:00:00.000000Z','{"estimate":1.5,"status":"ok","trials":0}');
INSERT INTO "autotune_winners" VALUES('sm90','toy','{"dtype":"bf16"}','{"dtype":"bf16","size":1}','{"arch":"sm90","multiprocessors":132,"name":"NVIDIA H100 80GB HBM3","shared_memory":232448}','3.6.0','abc','{"tile":16}','2025-01-01T00:00:00.000000Z','{"default_latency_us":12.5,"error":0.001,"latency_us":10.0,"registers":64,"shared_memory":4096,"spill_bytes":0,"spread":0.02,"status":"ok","trials":2}');
COMMIT;
